"""Times one weight format in one compile mode. Both entry points expect a new process."""

import os
import random
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise, product
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from lockstep import Engine, SamplingParams
from lockstep.apps.bench.internals import open_model
from lockstep.apps.bench.meters import peak_memory
from lockstep.apps.bench.plan import Plan


def compile_seconds(plan: Plan, weights: str, mode: str, caches: str | None) -> float:
    with _load(plan, weights, mode, caches) as engine:
        return engine.stats()["compile_seconds"]


def measure(plan: Plan, weights: str, mode: str, caches: str | None) -> list[dict[str, Any]]:
    """One row for each batch size and context length."""
    rows = []
    with _load(plan, weights, mode, caches) as engine:
        stats = engine.stats()
        device = torch.device(stats["device"])
        # Shortest first, since the peak of memory only rises.
        for batch, context in sorted(product(plan.batches, plan.contexts), key=lambda pair: pair[0] * pair[1]):
            _, *rounds = (_token_times(engine, plan, batch, context) for _ in range(plan.rounds + 1))
            gaps = [gap for times in rounds for gap in times[1:]]
            rows.append({
                "weights": weights, "compile": mode, "batch": batch, "context": context, "backend": stats["backend"],
                "weight_bytes": stats["weight_bytes"], "packed_weight_bytes": stats["packed_weight_bytes"],
                "first_token_ms": 1e3 * median(times[0] for times in rounds),
                "inter_token_p50_ms": 1e3 * float(np.percentile(gaps, 50)),
                "inter_token_p99_ms": 1e3 * float(np.percentile(gaps, 99)),
                "tokens_per_second": median(batch * (plan.new_tokens - 1) / sum(times[1:]) for times in rounds),
                "cached_compile_seconds": stats["compile_seconds"],
                "peak_memory_bytes": peak_memory(device),
            })  # fmt: skip
    return sorted(rows, key=lambda row: (row["batch"], row["context"]))


def _load(plan: Plan, weights: str, mode: str, caches: str | None) -> Engine:
    arguments: dict[str, Any] = plan.load | {"weights": weights, "compile": mode, "enable_prefix_caching": False}
    arguments |= {"max_batch": max(plan.batches), "max_seq_len": plan.load["max_seq_len"] or plan.positions}
    arguments["model"] = open_model(plan.load["model"], torch.device(plan.load["device"]), weights, **plan.access)
    if caches:
        arguments["cache_dir"] = caches
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    return Engine.load(**arguments)


def _token_times(engine: Engine, plan: Plan, batch: int, context: int) -> list[float]:
    """The seconds before each token of the batch's last request. The others outlast it, so the batch stays full."""
    vocabulary = range(engine.stats()["vocab_size"])
    *others, last = (random.Random().choices(vocabulary, k=context) for _ in range(batch))
    params = SamplingParams(max_tokens=plan.new_tokens, temperature=0, ignore_eos=True)
    longer = replace(params, max_tokens=plan.new_tokens + plan.head_start(batch, context))
    with ExitStack() as streams:
        # The host's clock, on a GPU too: a token has arrived when it is read, but a CUDA event would wait for the
        # step that is queued ahead.
        times = [perf_counter()]
        running = [streams.enter_context(engine.stream(prompt, longer)) for prompt in others]
        for chunk in streams.enter_context(engine.stream(last, params)):
            if chunk.error:
                raise chunk.error
            times += [perf_counter()] * len(chunk.token_ids)
    for stream in running:  # They are cancelled. Wait for their ends, so that the next round starts on an idle engine.
        if error := [*stream][-1].error:
            raise error
    return [end - start for start, end in pairwise(times)]
