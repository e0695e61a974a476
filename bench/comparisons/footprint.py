"""Start-up time and memory."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

from bench.contest import Contest, comparison
from bench.material import MODELS, folder
from bench.sides import Side
from bench.turns import Figure, take_turns
from lockstep.apps.bench.internals import Shape


def _seconds_from_launch(contest: Contest, launch: Callable[[], Side], new: int, turn: int) -> float:
    prompts, start = contest.passages(32, 1, turn), perf_counter()
    with launch() as side:
        side.call("generate", prompts, new)
        return perf_counter() - start


@comparison(*MODELS)
def start(contest: Contest) -> Iterator[Figure]:
    """From process start to the first token with the compiled step on disk, beside transformers eager."""
    # transformers is quickest in the checkpoint's own type, which it maps without a copy.
    launches = {"ours": contest.lockstep, "theirs": partial(contest.transformers, _own_dtype(contest))}
    sides = {name: partial(_seconds_from_launch, contest, launch, 1) for name, launch in launches.items()}
    results = take_turns(sides, min(contest.rounds, 3))
    yield Figure(
        "Process start to first token, cached", "s", results["ours"], "transformers eager", results["theirs"], 1
    )


@comparison("135M", "360M")
def cold_start(contest: Contest) -> Iterator[Figure]:
    """The same with empty caches: default options beside transformers eager, then both sides compiled. One round."""
    for ours, compiled, measure, peer in (
        ("auto", False, "cold", "transformers eager"),
        ("aot", True, "cold and compiled", "transformers compiled"),
    ):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            environment = {"LOCKSTEP_CACHE_DIR": f"{empty}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{empty}/inductor"}
            their_environment = {"TORCHINDUCTOR_CACHE_DIR": f"{empty}/theirs"}
            launches = (
                partial(contest.transformers, _own_dtype(contest), compiled=compiled, environment=their_environment),
                partial(contest.lockstep, compile=ours, environment=environment),
            )
            # transformers prefills eagerly, and compiles only for the second token.
            their_time, our_time = (_seconds_from_launch(contest, launch, 2, 0) for launch in launches)
        yield Figure(f"Process start to second token, {measure}", "s", [our_time], peer, [their_time], 1)


def _own_dtype(contest: Contest) -> str:
    return contest.config.get("dtype") or contest.config.get("torch_dtype") or "float32"


@comparison(*MODELS)
def memory(contest: Contest) -> Iterator[Figure]:
    """Resident memory beyond `import torch` after a request of 512 tokens, beside the weights and the cache."""
    script = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    baseline = int(subprocess.check_output([sys.executable, "-c", script])) / 1e6
    for weights in ("exact", "int8", "int4"):
        with contest.lockstep(weights) as ours:
            ours.call("generate", contest.passages(448), 64)
            stats, used = ours.call("stats"), ours.resident_megabytes() - baseline
        cache = 512 * Shape.of(folder(contest.model)).cache_values() * (4 if stats["cache_dtype"] == "fp32" else 2)
        needed, allowed = (stats["weight_bytes"] + cache) / 1e6, (1.25 * stats["weight_bytes"] + cache) / 1e6
        yield Figure(
            f"Resident memory, {weights}", "MB", [used], "weights + cache", [needed], at_most=round(allowed / needed, 3)
        )


@comparison("135M")
def growth(contest: Contest) -> Iterator[Figure]:
    """Resident memory after 20,480 tokens a round, beside that after the first requests."""
    ours, work, sizes = contest.lockstep("int8"), contest.throughput(8, 32, 128), []
    for turn in range(2 + 20 * contest.rounds):
        work(ours, turn)
        sizes.append(ours.resident_megabytes())
    measure = f"Resident memory after {20_480 * contest.rounds:,} more tokens, int8"
    yield Figure(measure, "MB", sizes[-1:], "after 2,048 tokens", sizes[1:2], at_most=1.02)
