"""llama.cpp through its C API: a step costs one call and an argmax in Python."""

import re
from itertools import takewhile
from time import perf_counter, sleep

import llama_cpp as api
import numpy as np

from bench.peers.gguf_files import gguf_file

BATCH = 512  # Tokens to a call, which is llama.cpp's own default.


@api.llama_log_callback
def _silence(*_: object) -> None:
    pass


class LlamaCpp:
    def __init__(
        self,
        model: str,
        threads: int,
        weights: str,
        capacity: int = 1024,
        reuse: bool = False,
        sequences: int = 1,
        flash_attention: bool = False,
        micro_batch: int = BATCH,
        unified: bool = False,
        mmap: bool = True,
        mlock: bool = False,
        repack: bool = True,
    ) -> None:
        """`capacity` is the tokens of all `sequences` together, which share one cache if it is `unified`.

        `micro_batch` is how many tokens of a call llama.cpp takes through the layers together. With `repack`, it copies
        weights into its extra buffer types, in which it has faster kernels for some formats.
        """
        api.llama_log_set(_silence, None)
        api.llama_backend_init()
        loading, mode = api.llama_model_default_params(), "_".join(["MMAP"] * mmap + ["MLOCK"] * mlock) or "NONE"
        loading.load_mode, loading.use_extra_bufts = getattr(api, f"LLAMA_LOAD_MODE_{mode}"), repack
        self.model = api.llama_model_load_from_file(bytes(gguf_file(model, weights)), loading)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {model} as {weights}")
        params = api.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = capacity, BATCH, micro_batch
        params.n_seq_max, params.kv_unified = sequences, unified
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type, params.no_perf = int(flash_attention), True
        self.context, self.batch = api.llama_init_from_model(self.model, params), api.llama_batch_init(BATCH, 0, 1)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context for {model}")
        self.vocab, self.reuse = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model)), reuse
        self.held: list[list[int]] = [[] for _ in range(sequences)]  # These are each sequence's tokens in the cache.

    @staticmethod
    def instruction_set() -> str:
        features = api.llama_print_system_info().decode()
        return " ".join(re.findall(r"\b((?:AVX|AMX|NEON|DOTPROD|MATMUL|SVE)\w*) = 1", features)) or "generic"

    def weight_bytes(self) -> int:
        return api.llama_model_size(self.model)

    def generate(self, prompts: list[list[int]], new: int) -> dict:
        start = perf_counter()
        steps, first = [self._prefill(prompts)], perf_counter()
        while len(steps) < new:
            steps.append(self._step(steps[-1]))
        tokens = [list(row) for row in zip(*steps, strict=True)]
        return {"first": first - start, "total": perf_counter() - start, "tokens": tokens}

    def type_keys(self, prompts: list[list[int]], interval: float, budget: float) -> list[float]:
        """The seconds from each key press to its first token. Generation goes on until the next press."""
        waits, pressed = [], perf_counter()
        for prompt in prompts:
            tokens = self._prefill([prompt])
            waits.append(perf_counter() - pressed)
            deadline, pressed = pressed + budget, max(pressed + interval, perf_counter())
            while perf_counter() < min(deadline, pressed):
                tokens = self._step(tokens)
            sleep(max(0, pressed - perf_counter()))
        return waits

    def logits(self, ids: list[int]) -> np.ndarray:
        """`[len(ids), vocab]`, for at most `BATCH` ids."""
        self._keep(0, 0)
        return self._decode([(0, token, True) for token in ids]).copy()

    def _prefill(self, prompts: list[list[int]]) -> list[int]:
        """Each prompt's first new token. The prompts go through the model together."""
        rows = []
        for sequence, prompt in enumerate(prompts):
            common = takewhile(lambda pair: pair[0] == pair[1], zip(self.held[sequence], prompt[:-1], strict=False))
            self._keep(sequence, len(list(common)) if self.reuse else 0)
            *rest, last = prompt[len(self.held[sequence]) :]
            rows += [*((sequence, token, False) for token in rest), (sequence, last, True)]
        calls = (self._decode(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH))
        return [token for logits in calls for token in logits.argmax(1).tolist()]

    def _step(self, tokens: list[int]) -> list[int]:
        return self._decode([(sequence, token, True) for sequence, token in enumerate(tokens)]).argmax(1).tolist()

    def _keep(self, sequence: int, length: int) -> None:
        memory = api.llama_get_memory(self.context)
        # A recurrent state cannot be taken back part of the way.
        if not api.llama_memory_seq_rm(memory, sequence, length, -1):
            api.llama_memory_seq_rm(memory, sequence, -1, -1)
            length = 0
        del self.held[sequence][length:]

    def _decode(self, rows: list[tuple[int, int, bool]]) -> np.ndarray:
        """Each row is a sequence, its next token, and whether the result has that token's logits."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for index, (sequence, token, is_output) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, len(self.held[sequence]), is_output
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            self.held[sequence].append(token)
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        if not (outputs := sum(is_output for *_, is_output in rows)):
            return np.empty((0, self.vocab))
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), (outputs, self.vocab))
