"""Carries out a plan. Each engine gets a new process, or its compile time and memory would depend on the last one."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch

from lockstep import __version__
from lockstep.apps.bench import decoding, samplers
from lockstep.apps.bench.bandwidth import read_bandwidth
from lockstep.apps.bench.internals import Shape, usable_cores
from lockstep.apps.bench.meters import processor_name
from lockstep.apps.bench.plan import Plan

Result = TypeVar("Result")


def run(plan: Plan, announce: Callable[[str], object]) -> dict[str, Any]:
    """The report, ready for JSON. A model that is a config file gets random weights."""
    model, device = plan.load["model"], torch.device(plan.load["device"])
    threads = usable_cores() if plan.load["threads"] is None else plan.load["threads"]
    if not 1 <= threads <= 1024:
        raise ValueError(f"threads must be from 1 to 1024, not {threads}")
    shape = Shape.of(model, plan.load["max_seq_len"], **plan.access)
    if plan.positions > (limit := min(plan.load["max_seq_len"] or shape.max_positions, shape.max_positions)):
        raise ValueError(f"the longest sequence would have {plan.positions} tokens, but {limit} fit: lower --context")

    plan = replace(plan, load=plan.load | {"threads": threads})
    rows = [row for pair in product(plan.weights, plan.modes) for row in _decode(plan, *pair, announce)]

    announce("measuring the memory's read bandwidth")
    bandwidth = read_bandwidth(device, threads)
    for row in rows:
        size = row["packed_weight_bytes"] * shape.share_read(row["batch"], row["weights"])
        read = size * row["tokens_per_second"] / row["batch"]
        row |= {"gigabytes_per_second": read / 1e9, "bandwidth_share": read / bandwidth}
    if plan.sampler:
        announce("timing the samplers")
    return {
        "model": model,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name(),
        "threads": threads,
        "versions": {"lockstep": __version__, "torch": str(torch.__version__)},
        "read_gigabytes_per_second": bandwidth / 1e9,
        "decoding": rows,
        "sampling": _in_new_process(samplers.measure, plan, shape.vocab_size) if plan.sampler else [],
    }


def _decode(plan: Plan, weights: str, mode: str, announce: Callable[[str], object]) -> list[dict[str, Any]]:
    compiles = mode not in ("eager", "replay")
    cold = plan.cold and compiles
    with TemporaryDirectory(prefix="lockstep-bench-") if cold else nullcontext() as caches:
        if compiles:  # Even if it is not reported, so that the next process finds the caches full.
            announce(f"compiling {weights}, {mode}")
            seconds = _in_new_process(decoding.compile_seconds, plan, weights, mode, caches)
        announce(f"timing {weights}, {mode}")
        rows = _in_new_process(decoding.measure, plan, weights, mode, caches)
    return [row | {"cold_compile_seconds": seconds if cold else None} for row in rows]


def _in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(function, *arguments).result()
        except BrokenExecutor:
            raise OSError("the measuring process was killed; it may have run out of memory") from None
