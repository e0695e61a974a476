"""The timed stages. Every engine does the same work: greedy tokens after random prompts, from random weights."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.gpu_check.records import Row
from bench.gpu_check.setting import ALONE, Setting, Unavailable
from lockstep import SamplingParams, generate, generate_next_token, load_model
from lockstep.apps.bench.bandwidth import SIZE, read_bandwidth
from lockstep.apps.bench.internals import Shape
from lockstep.apps.bench.samplers import FILTERS, Lineup
from lockstep.models.families import read_architecture

# Continues each prompt by so many tokens. Returns the seconds to the first token and to the last.
Generate = Callable[..., tuple[float, float]]

CONTEXT = 8  # The prompts of a batch of 32 then fit one pass, so that the batch is full from its first token on.
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
_WARM_UPS = 2  # PyTorch's own CUDA graphs are recorded in the second run.


class _Case(NamedTuple):
    batch: int
    context: int
    new: int  # It is 1 for a prefill.
    penalized: bool = False

    def __str__(self) -> str:
        decoding = f"decode{' with penalties' * self.penalized}, batch {self.batch}"
        return decoding if self.new > 1 else f"prefill of {self.context}"


class _Work:
    """The sizes of what is timed."""

    def __init__(self, setting: Setting) -> None:
        self.batches, new, prefills, self.rounds = setting.size(((1, 32), 64, (512, 2048), 3), ((1, 2), 2, (20,), 1))
        self.capacity, self.longest = CONTEXT + new, max(prefills) + 1
        self.cases = [_Case(batch, CONTEXT, new) for batch in self.batches] + [_Case(1, each, 1) for each in prefills]


def time_samplers(setting: Setting) -> Iterator[Row]:
    vocab, rounds = setting.size((setting.config("8B")["vocab_size"], 3), (300, 1))
    cases = setting.size(product((1, 32), FILTERS), [(2, "top-p 0.9")])
    lineups = [Lineup(batch, vocab, name, setting.device, 1, "triton", compiled=True) for batch, name in cases]
    yield ALONE
    for lineup in lineups:
        yield lineup.time(rounds) | {"vocab": vocab}


def time_lockstep(setting: Setting, shape: str, weights: str, products: str = "own") -> Iterator[Row]:
    """With the "vendor" `products`, the engine is loaded with `invariant=False`."""
    work, invariant = _Work(setting), products != "vendor"
    cases = work.cases + [work.cases[1]._replace(penalized=True)] * (invariant and weights == "bf16")
    run, size = _lockstep(
        setting, shape, weights, None, max_batch=max(work.batches), max_seq_len=work.longest, invariant=invariant,
        kv_cache_memory_bytes=setting.size(1 << 30, None),
    )  # fmt: skip
    engine = "Lockstep" if invariant else "Lockstep, `invariant=False`"
    yield from _time(setting, run, size, {"engine": engine, "shape": shape, "weights": weights}, cases)


def time_mode(setting: Setting, mode: str) -> Iterator[Row]:
    with setting.pretending() if mode == "replay" else nullcontext():
        run, size = _lockstep(
            setting, "0.6B", "bf16", mode, max_batch=1, max_seq_len=_Work(setting).capacity, prefill_chunk=CONTEXT
        )
    yield from _time(setting, run, size, {"loop": "Engine", "mode": mode, "shape": "0.6B"})


def _lockstep(setting: Setting, shape: str, weights: str, mode: str | None, **options: Any) -> tuple[Generate, int]:
    """With the bytes that its weights take."""
    engine = setting.engine(setting.checkpoint(shape, weights), mode, enable_prefix_caching=False, **options)

    def run(prompts: list[list[int]], new: int, **penalties: float) -> tuple[float, float]:
        params = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, **penalties)
        outs = engine.generate_batch(prompts, params)
        if error := next((out.error for out in outs if out.error), None):
            raise error
        return outs[0].timings.time_to_first_token, outs[0].timings.total

    return run, engine.stats()["weight_bytes"]


def time_torchtune(setting: Setting, mode: str) -> Iterator[Row]:
    """Lockstep's `generate` with a compiled `generate_next_token`, as a program written for torchtune calls it."""
    model = load_model(setting.checkpoint("0.6B"), backend="triton", device=setting.device)
    model.setup_caches(1, torch.bfloat16, decoder_max_seq_len=_Work(setting).capacity)
    compiled = torch.compile(generate_next_token, mode=mode, fullgraph=True)

    def run(prompts: list[list[int]], new: int) -> tuple[float, float]:
        clock = _Clock(setting)

        def step(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:  # The first token comes before it.
            clock.note_first_token()
            return compiled(*arguments, **keywords)

        ids = torch.tensor(prompts, device=setting.device)
        generate(model, ids, max_generated_tokens=new, pad_id=-1, temperature=0, custom_generate_next_token=step)
        return clock.stop()

    size = sum(weight.nbytes for weight in model.parameters())
    yield from _time(setting, run, size, {"loop": "torchtune's", "mode": mode, "shape": "0.6B"})


def time_transformers(setting: Setting, shape: str) -> Iterator[Row]:
    """With a static cache, for which `generate` compiles its decoding step and replays CUDA graphs."""
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable("transformers is not installed")
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise Unavailable(f"it needs transformers 5, and this is {transformers.__version__}")
    config, work = transformers.AutoConfig.for_model(**setting.config(shape)), _Work(setting)
    with setting.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    compiling = transformers.CompileConfig(fullgraph=True, dynamic=False)
    compiling._compile_all_devices = True  # Otherwise a rehearsal would compile nothing.
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, compile_config=compiling)
    # Each batch size keeps its cache, since a new one would have the graphs compiled or recorded again.
    caches = {batch: transformers.StaticCache(config, max_cache_len=work.capacity) for batch in work.batches}

    @torch.inference_mode()
    def run(prompts: list[list[int]], new: int) -> tuple[float, float]:
        cache = caches[len(prompts)] if new > 1 else None  # A prefill alone is quickest with no static cache.
        if cache is not None:
            cache.reset()
        clock, ids = _Clock(setting), torch.tensor(prompts, device=setting.device)
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, past_key_values=cache,
            logits_processor=[lambda _, scores: clock.note_first_token() or scores],
        )  # fmt: skip
        if new > 1 and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers did not compile its step")
        return clock.stop()

    labels = {"engine": f"transformers {transformers.__version__}", "shape": shape, "weights": "bf16"}
    yield from _time(setting, run, sum(weight.nbytes for weight in model.parameters()), labels, work.cases)


class _Clock:
    """Times a loop that leaves its tokens on the device. It waits for the device only at the first and the last."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._first, self._start = setting, None, perf_counter()

    def note_first_token(self) -> None:
        self._first = self._first or self._seconds()

    def stop(self) -> tuple[float, float]:
        return self._first, self._seconds()

    def _seconds(self) -> float:
        self._setting.synchronize()
        return perf_counter() - self._start


def _time(
    setting: Setting, run: Generate, weight_bytes: int, labels: Row, cases: Sequence[_Case] = ()
) -> Iterator[Row]:
    """Without `cases`, it times decoding at batch 1."""
    work = _Work(setting)
    cases = cases or work.cases[:1]

    def rounds(case: _Case, count: int) -> Sequence[tuple[float, float]]:
        prompts = [setting.prompt(case.context, seed) for seed in range(count * case.batch)]
        return [run(prompts[turn::count], case.new, **_PENALTIES if case.penalized else {}) for turn in range(count)]

    for case in setting.size(cases, cases[:1]):
        rounds(case, setting.size(_WARM_UPS, 1))
    yield ALONE
    bandwidth = read_bandwidth(setting.device, 1, setting.size(SIZE, 1 << 20))
    weights = labels.get("weights", "bf16")
    read = weight_bytes * Shape(read_architecture(setting.config(labels["shape"]))).share_read(1, weights)
    for case in cases:
        (batch, context, new, _), times = case, rounds(case, work.rounds)
        rates = [batch * (new - 1) / (last - first) if new > 1 else context / last for first, last in times]
        yield labels | {
            "work": str(case),
            "tokens_per_second": median(rates),
            "bandwidth_share": read * median(rates) / batch / bandwidth if new > 1 else None,
            "read_gigabytes_per_second": bandwidth / 1e9,
            "rounds": rates,
        }
