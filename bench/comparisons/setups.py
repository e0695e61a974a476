"""Lockstep beside itself: in each compile mode, with other kernels, and on a busy machine."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from bench.contest import SPEED, Contest, comparison
from bench.turns import Figure, take_turns


@comparison("135M")
def modes(contest: Contest) -> Iterator[Figure]:
    """`compile="replay"` beside eager, AOTInductor and `torch.compile`, in int8 at batch 1 and 8."""
    targets = {"eager": None, "aot": 0.97, "default": None}
    peers = {f'compile="{mode}"': (contest.lockstep("int8", compile=mode), least) for mode, least in targets.items()}
    ours = contest.lockstep("int8", compile="replay")
    for size, speed in (1, contest.decode_speed()), (8, contest.throughput(8, 4, 32)):
        yield from contest.against(f"Replay, batch {size}, int8", SPEED, speed, ours, peers)


@comparison("135M", by_name=True)
def generic(contest: Contest) -> Iterator[Figure]:
    """The kernels for a CPU that has none of the other instruction sets, beside this CPU's own."""
    for weights in ("exact", "int8"):
        ours, peer = contest.lockstep(weights, environment={"LOCKSTEP_ISA": "generic"}), contest.shared(weights)
        measure, peers = f"Decode with the generic kernels, {weights}", {"this CPU's kernels": (peer, None)}
        yield from contest.against(measure, SPEED, contest.decode_speed(8, 16), ours, peers)


@comparison("135M")
def neighbour(contest: Contest) -> Iterator[Figure]:
    """Decoding while another process spins on one core. Threads that wait for each other then get half the time."""
    speed, ours = contest.decode_speed(new=128), contest.shared("int8")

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
