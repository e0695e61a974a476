"""The public face of the engine. It checks arguments, makes jobs and waits for them."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from lockstep.engine import requests
from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.prompts import Prompt, Text, encode_prompt
from lockstep.engine.api.results import Completion, Perplexity, Score
from lockstep.engine.api.streams import AsyncStream, Stream
from lockstep.engine.methods.beams import BeamSearch
from lockstep.engine.methods.generation import Generation, Request
from lockstep.engine.methods.perplexity import measure_perplexity
from lockstep.engine.methods.strategies import Strategy
from lockstep.engine.requests import Blank
from lockstep.engine.runtime import Runtime
from lockstep.engine.scheduling.jobs import call_with_slots
from lockstep.engine.startup import Options, Started, start
from lockstep.kernels.formats.matrix import Matrix
from lockstep.models.updates import plan_update
from lockstep.models.weights import matrices_of
from lockstep.support.checks import integer, items, token_ids

DolaLayers = str | Sequence[int] | None


class Streamer(Protocol):
    """As in transformers: it is given the prompt, then each new token, then `end`."""

    def put(self, value: Tensor, /) -> None: ...
    def end(self) -> None: ...


class Engine:
    """A model that generates and scores. Threads and asyncio tasks can share it. Make one with `Engine.load`."""

    def __init__(self, started: Started) -> None:
        self._started: Started | None = started
        self._worker = started.worker
        self._close = weakref.finalize(self, started.worker.close)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        weights: str = "exact",
        compile: str = "auto",
        backend: str = "auto",
        device: str | torch.device = "auto",
        max_batch: int = 8,
        max_seq_len: int | None = None,
        threads: int | None = None,
        draft: str | os.PathLike[str] | None = None,
        draft_weights: str | None = None,
        enable_prefix_caching: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dtype: str = "auto",
        prefill_chunk: int = 256,
        tensor_parallel: bool = False,
    ) -> Self:
        """Load a hub model or a folder. docs/api.md describes each option."""
        options = Options(
            weights=weights, compile=compile, backend=backend, device=device, max_batch=max_batch,
            max_seq_len=max_seq_len, threads=threads, draft=draft, draft_weights=draft_weights,
            enable_prefix_caching=enable_prefix_caching, cache_dir=cache_dir, cache_dtype=cache_dtype,
            prefill_chunk=prefill_chunk, tensor_parallel=tensor_parallel,
        )  # fmt: skip
        return cls(start(model, options))

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        strategy: Strategy | None = None,
        *,
        streamer: Streamer | None = None,
    ) -> Completion:
        """Continue a string, a list of token ids or a list of chat messages."""
        return self._complete(requests.check_request(self._runtime, prompt, params), strategy, streamer)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        n: int = 1,
    ) -> list[Completion]:
        """`n` completions for each prompt, in order. One that fails has `error` set and leaves the others alone."""
        runtime, listed, n = self._runtime, items("prompts", prompts), integer("n", n, 1)
        each = (
            [params] * len(listed) if params is None or isinstance(params, SamplingParams) else items("params", params)
        )
        if len(each) != len(listed):
            raise ValueError(f"there are {len(listed)} prompts but {len(each)} params")
        checked = [requests.check_request(runtime, *pair) for pair in zip(listed, each, strict=True)]
        return self._worker.run([job for request in checked for job in requests.generations(runtime, request, n)])

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream:
        """Start generating at once, and iterate over the chunks as they come."""
        return Stream(self._job(requests.check_request(self._runtime, prompt, params)), self._worker, self)

    def astream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncStream:
        """`stream` for `async for`."""
        return AsyncStream(self._job(requests.check_request(self._runtime, prompt, params)), self._worker, self)

    def beam_search(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        beams: int = 4,
        max_tokens: int | None = None,
        length_penalty: float = 1.0,
    ) -> list[Completion]:
        """All the beams, best first, each with its `score`."""
        if max_tokens is not None:
            params = replace(params or SamplingParams(), max_tokens=max_tokens)
        request = requests.check_request(self._runtime, prompt, params)
        search = requests.search(self._runtime, request, BeamSearch(beams, length_penalty))
        _or_raise(*self._worker.run([search]))
        return search.completions[:beams]

    def fill(
        self,
        context: Prompt,
        params: SamplingParams | None = None,
        strategy: Strategy | None = None,
        task_mask: bool = False,
        unidirectional: bool = False,
    ) -> Completion:
        """Fill the `[MASK]` in a GLM's context, or one appended to it: `[gMASK]` with `task_mask`."""
        request = requests.check_request(self._runtime, context, params, Blank(task_mask, unidirectional))
        return self._complete(request, strategy)

    def score(
        self, context: Prompt, continuation: Text, temperature: float = 1.0, dola_layers: DolaLayers = None,
        *, top_logprobs: int = 0,
    ) -> Score:  # fmt: skip
        """The log-probabilities of `continuation` after `context`, of logits / `temperature`."""
        return self.score_batch([(context, continuation)], temperature, dola_layers, top_logprobs=top_logprobs)[0]

    def score_batch(
        self, pairs: Iterable[tuple[Prompt, Text]], temperature: float = 1.0, dola_layers: DolaLayers = None,
        *, top_logprobs: int = 0,
    ) -> list[Score]:  # fmt: skip
        """`score` for each (context, continuation)."""
        scorer = requests.scorer(self._runtime, temperature, dola_layers, top_logprobs)
        listed = [items("each of pairs", pair) for pair in items("pairs", pairs)]
        if any(len(pair) != 2 for pair in listed):
            raise ValueError("each of pairs must be a context and a continuation")
        jobs = [job for context, text in listed for job, _ in requests.scorings(scorer, context, [text])]
        return [score for [score] in self._worker.run(jobs)]

    def choose(
        self, context: Prompt, choices: Sequence[Text], temperature: float = 1.0, dola_layers: DolaLayers = None,
        task_mask: bool = False, unidirectional: bool = False, *, top_logprobs: int = 0,
    ) -> list[Score]:  # fmt: skip
        """One `score` for each choice. The context is computed once."""
        scorer = requests.scorer(self._runtime, temperature, dola_layers, top_logprobs)
        blank = Blank(task_mask, unidirectional) if task_mask or unidirectional else None
        groups = requests.scorings(scorer, context, items("choices", choices), blank)
        scores: dict[int, Score] = {}
        for (_, members), results in zip(groups, self._worker.run([job for job, _ in groups]), strict=True):
            scores.update(zip(members, results, strict=True))
        return [scores[index] for index in range(len(scores))]

    def perplexity(
        self, text: Text, window: int | None = None, stride: int | None = None, loss_mask: Sequence[Any] | None = None,
        task_mask: bool = False, unidirectional: bool = False, *, progress: Callable[[int, int], object] | None = None,
    ) -> Perplexity:  # fmt: skip
        """Of a text of any length. `progress(done, total)` is called, in tokens, after each window."""
        return measure_perplexity(
            self._runtime,
            self._worker.run,
            text,
            window,
            stride,
            loss_mask,
            task_mask,
            unidirectional,
            progress,
        )

    def update_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy in tensors by their Hugging Face names, all or some, once earlier requests have finished."""
        started = self._open()
        transfers = plan_update(state_dict, started.architecture.sources, started.parts)

        def update() -> None:
            for slot in self._worker.scheduler.lane.slots:
                slot.clear()
            for transfer in transfers:
                transfer.run()
            for matrix in matrices_of(transfers):
                matrix.pack()
            started.runtime.weights_version += 1

        self._worker.run([call_with_slots(update, started.runtime.slots)])

    def reset_prefix_cache(self) -> None:
        runtime = self._runtime

        def forget() -> None:
            for slot in self._worker.scheduler.lane.slots + (runtime.draft.slots if runtime.draft else []):
                slot.shared = False

        self._worker.run([call_with_slots(forget, 0)])

    def encode(self, text: Prompt) -> list[int]:
        """The ids that a prompt would have, for a string of any length or for chat messages."""
        runtime = self._runtime
        if isinstance(text, str):
            return runtime.require_tokenizer("encode").encode(text)
        return encode_prompt(runtime, text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._runtime.require_tokenizer("decode").decode(token_ids("ids", ids), skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be only a part of a character."""
        return self._runtime.require_tokenizer("token_bytes").token_bytes(integer("token_id", token_id))

    def stats(self) -> dict[str, Any]:
        """The resolved settings, and counts since loading."""
        started = self._open()
        runtime, scheduler = started.runtime, self._worker.scheduler
        size = sum(buffer.nbytes for buffer in runtime.model.buffers())
        matrices = {part.target for part in started.parts.values() if isinstance(part.target, Matrix)}
        return {
            "model": started.name,
            "compile": started.steps[0].mode,
            "backend": runtime.backend,
            "device": str(runtime.device),
            "weights": runtime.model._storage.blocks,
            "weight_bytes": size,
            "packed_weight_bytes": size - sum(matrix.spare_bytes for matrix in matrices),
            "cache_dtype": runtime.cache_dtype,
            "threads": started.threads,
            "rank": runtime.rank,
            "ranks": runtime.ranks,
            "max_batch": runtime.slots,
            "max_seq_len": runtime.capacity,
            "vocab_size": runtime.vocab_size,
            "bos_token_id": runtime.special.bos,
            "eos_token_ids": sorted(runtime.special.eos),
            "compile_seconds": sum(step.seconds for step in started.steps),
            "compilations": sum(step.compilations for step in started.steps),
            **{name: runtime.counts[name] for name in ("prefill_tokens", "reused_tokens", "drafted", "accepted")},
            "running": len(scheduler.running),
            "queued": len(scheduler.queued),
            "free_slots": len(scheduler.free),
            "weights_version": runtime.weights_version,
        }

    def close(self) -> None:
        """Cancel what is running and free the model. Dropping the engine, or leaving the interpreter, does it too."""
        self._close()
        self._started = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Started:
        started = self._started
        self._worker.check_open()
        assert started is not None
        return started

    @property
    def _runtime(self) -> Runtime:
        return self._open().runtime

    def _job(self, request: Request, strategy: Strategy | None = None) -> Generation:
        runtime = self._runtime
        return (
            requests.generations(runtime, request)[0]
            if strategy is None
            else requests.search(runtime, request, strategy)
        )

    def _complete(self, request: Request, strategy: Strategy | None, streamer: Streamer | None = None) -> Completion:
        job = self._job(request, strategy)
        if streamer is None:
            return _or_raise(*self._worker.run([job]))
        try:
            with Stream(job, self._worker, self) as stream:
                streamer.put(torch.tensor([request.prompt]))
                for chunk in stream:
                    for token in chunk.token_ids:
                        streamer.put(torch.tensor([token]))
        finally:
            streamer.end()
        return _or_raise(job.future.result())


def _or_raise(completion: Completion) -> Completion:
    if completion.error is not None:
        raise completion.error
    return completion
