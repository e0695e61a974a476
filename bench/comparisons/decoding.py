"""Plain decoding and prefill."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from time import perf_counter

import torch

from bench.contest import Contest, comparison
from bench.material import MODELS, folder
from bench.peers.huggingface import Transformers
from bench.peers.ours import Lockstep
from bench.sides import with_libraries
from bench.turns import Figure, take_turns
from lockstep.apps.bench.bandwidth import read_bandwidth
from lockstep.apps.bench.internals import Shape, fused_sampler

SPEED = "tokens/s"


@comparison(*MODELS)
def decode(contest: Contest) -> Iterator[Figure]:
    """Batch 1 with exact weights, beside llama.cpp F16 and the memory's read bandwidth."""
    speed, ours = contest.decode_speed(), contest.lockstep()
    peer = contest.llama_cpp("F16", speed)
    sides = {"ours": partial(speed, ours), "peer": partial(speed, peer)}
    sides["memory"] = lambda _: read_bandwidth(torch.device("cpu"), contest.threads)
    results = take_turns(sides, contest.rounds)
    yield Figure("Decode, exact", SPEED, results["ours"], "llama.cpp F16", results["peer"], 1.3)
    size = ours.call("stats")["packed_weight_bytes"] * Shape.of(folder(contest.model)).share_read()
    read, best = [rate * size / 1e9 for rate in results["ours"]], [max(results["memory"]) / 1e9] * contest.rounds
    yield Figure("Weights read in decoding, exact", "GB/s", read, "best read loop", best, 0.75)


@comparison("135M")
def pytorch(contest: Contest) -> Iterator[Figure]:
    """Batch 1 with exact weights, beside transformers in each mode, torchtune and CTranslate2."""
    speed, peers = contest.decode_speed(32, 32), {}
    for dtype in ("float32", "bfloat16"):
        peers[f"transformers eager {dtype}"] = contest.transformers(dtype), 4
        peers[f"transformers compiled {dtype}"] = contest.transformers(dtype, compiled=True), 4
    if contest.config["model_type"] == "llama":
        # Decoding is bound by memory reads, so the narrower type is its faster one.
        side = contest.side("tune.Torchtune", with_libraries("torchtune"), dtype="bfloat16", capacity=64)
        peers["torchtune compiled bfloat16"] = side, None
    for weights in ("float32", "int8"):
        peers[f"CTranslate2 {weights}"] = contest.ctranslate2(weights, speed), None
    yield from contest.against("Decode, exact", SPEED, speed, contest.lockstep(), peers)


@comparison(*MODELS)
def context(contest: Contest) -> Iterator[Figure]:
    """Batch 1 with int8 after 2,000 tokens, or as many as the model allows, beside llama.cpp Q8_0."""
    length = min(2000, contest.max_positions - 48)
    speed = contest.decode_speed(length, 48)
    peers = {"llama.cpp Q8_0": (contest.llama_cpp("Q8_0", speed, capacity=length + 48), 1.3)}
    yield from contest.against(f"Decode at {length:,} tokens, int8", SPEED, speed, contest.lockstep("int8"), peers)


@comparison(*MODELS)
def batch(contest: Contest) -> Iterator[Figure]:
    """Eight requests at once with int8, beside CTranslate2 int8."""
    speed = contest.throughput(8, 8, 64)
    peers = {"CTranslate2 int8": (contest.ctranslate2("int8", speed), 2)}
    yield from contest.against("Decode, batch 8, int8", SPEED, speed, contest.lockstep("int8"), peers)


@comparison(*MODELS)
def prefill(contest: Contest) -> Iterator[Figure]:
    """512 tokens: exact beside transformers float32, and int8 beside CTranslate2 int8."""
    speed = contest.prefill_speed(512)
    peers = {"transformers float32": (contest.transformers(), 1)}
    yield from contest.against("Prefill of 512, exact", SPEED, speed, contest.lockstep(), peers)
    peers = {"CTranslate2 int8": (contest.ctranslate2("int8", speed), 1)}
    yield from contest.against("Prefill of 512, int8", SPEED, speed, contest.lockstep("int8"), peers)


@comparison("135M")
def replay(contest: Contest) -> Iterator[Figure]:
    """`compile="replay"` beside `compile="aot"`, at batch 1 and 8."""
    for weights in ("exact", "int8"):
        with contest.lockstep(weights, compile="replay") as ours, contest.lockstep(weights, compile="aot") as aot:
            for size, speed in ((1, contest.decode_speed()), (8, contest.throughput(8, 8, 48))):
                measure = f"Replay, batch {size}, {weights}"
                yield from contest.against(measure, SPEED, speed, ours, {'compile="aot"': (aot, 0.97)})


@comparison("135M")
def generic(contest: Contest) -> Iterator[Figure]:
    """The kernels for a CPU that has none of the other instruction sets, beside this CPU's own."""
    for weights in ("exact", "int8"):
        ours, peer = contest.lockstep(weights, environment={"LOCKSTEP_ISA": "generic"}), contest.lockstep(weights)
        measure, peers = f"Decode with the generic kernels, {weights}", {"this CPU's kernels": (peer, None)}
        yield from contest.against(measure, SPEED, contest.decode_speed(8, 16), ours, peers)


@comparison(*MODELS)
def capacity(contest: Contest) -> Iterator[Figure]:
    """A cache of 8,192 tokens, or as many as the model allows, beside one of 256, at the same live length."""
    most = min(8192, contest.max_positions)
    large, small = (contest.lockstep("int8", max_seq_len=size) for size in (most, 256))
    measure = f"Decode with capacity {most:,}, int8"
    yield from contest.against(measure, SPEED, contest.decode_speed(new=128), large, {"capacity 256": (small, 0.95)})


@comparison("135M")
def neighbour(contest: Contest) -> Iterator[Figure]:
    """Decoding while another process spins on one core. Threads that wait for each other then get half the time."""
    speed, ours = contest.decode_speed(new=128), contest.lockstep("int8")

    def crowded(turn: int) -> float:
        with subprocess.Popen(
            [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        ) as spinner:
            try:
                if hasattr(os, "sched_setaffinity"):
                    os.sched_setaffinity(spinner.pid, {min(os.sched_getaffinity(0))})
                spinner.stdout.readline()
                return speed(ours, turn)
            finally:
                spinner.kill()

    results = take_turns({"crowded": crowded, "alone": partial(speed, ours)}, contest.rounds)
    yield Figure("Decode beside a busy process, int8", SPEED, results["crowded"], "alone", results["alone"], 0.4)


@comparison("135M")
def sampler(contest: Contest) -> Iterator[Figure]:
    """One row of 151,936 random logits, beside transformers' warpers and `torch.multinomial`. No model runs."""
    from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    contest.ran_in_process(Lockstep, Transformers)
    # Made beforehand, since PyTorch's threads spin for a while afterwards and would take a core from the next side.
    rows = 3 * torch.randn(contest.rounds + 1, 20, 1, 151_936, generator=torch.Generator().manual_seed(0))

    def milliseconds(draw: Callable, turn: int) -> float:
        times = []
        for logits in rows[turn]:
            start = perf_counter()
            draw(logits)
            times.append(perf_counter() - start)
        return 1e3 * median(times)

    def warp_and_draw(warpers: LogitsProcessorList, logits: torch.Tensor) -> torch.Tensor:
        return torch.multinomial(warpers(None, logits).softmax(1), 1)

    for name, settings, warper in (
        ("top-k 50", {"top_k": 50}, TopKLogitsWarper(50)),
        ("top-p 0.9", {"top_p": 0.9}, TopPLogitsWarper(0.9)),
    ):
        ours = fused_sampler(1, torch.device("cpu"), contest.threads, temperature=0.8, **settings)
        theirs = partial(warp_and_draw, LogitsProcessorList([TemperatureLogitsWarper(0.8), warper]))
        sides = {"ours": partial(milliseconds, ours), "theirs": partial(milliseconds, theirs)}
        results = take_turns(sides, contest.rounds)
        yield Figure(f"Sampling of 152k, {name}", "ms", results["ours"], "transformers", results["theirs"], 20)
