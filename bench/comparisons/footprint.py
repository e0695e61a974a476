"""Loading, start-up time and memory."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter

from bench.contest import Contest, comparison
from bench.costs import cache_bytes
from bench.material import HEADLINE, converted, folder
from bench.sides import ROOT, Side
from bench.turns import Figure, take_turns
from lockstep import save_quantized

Launch = Callable[..., Side]


def _seconds_from_launch(contest: Contest, launch: Launch, new: int, turn: int) -> float:
    prompts, start = contest.passages(32, 1, turn), perf_counter()
    with launch() as side:
        side.call("generate", prompts, new)
        return perf_counter() - start


@comparison(HEADLINE, rounds=3)
def load(contest: Contest) -> Iterator[Figure]:
    """To the first token: a saved int8 folder beside llama.cpp's Q8_0 file, and int8 from bf16 beside exact weights."""
    from bench.peers.gguf_files import gguf_file

    def seconds(launch: Launch, turn: int) -> tuple[float, float]:
        """The time from the call that loads, and the time from the start of the process."""
        prompts, start = contest.passages(2, 1, turn), perf_counter()
        with launch() as side:
            return side.load_seconds + side.call("generate", prompts, 1)["total"], perf_counter() - start

    gguf_file(contest.model, "Q8_0")
    if not (saved := converted(contest.model, "saved-int8")).exists():
        save_quantized(folder(contest.model), saved, weights="int8")
    launches = {
        "saved int8": partial(contest.lockstep, model=str(saved)),
        # Its defaults map the file, which is its quickest way to a first token.
        "llama.cpp Q8_0": partial(contest.side, "llamacpp.LlamaCpp", weights="Q8_0", capacity=256),
        "int8 from bf16": partial(contest.lockstep, "int8"),
        "exact": contest.lockstep,
    }
    results = take_turns({name: partial(seconds, launch) for name, launch in launches.items()}, contest.rounds)
    for name, peer, target in ("saved int8", "llama.cpp Q8_0", 1), ("int8 from bf16", "exact", 0.5):
        (ours, ours_whole), (theirs, theirs_whole) = (
            map(list, zip(*results[each], strict=True)) for each in (name, peer)
        )
        yield Figure(f"Load to first token, {name}", "s", ours, peer, theirs, target)
        yield Figure(f"Process start to first token, {name}", "s", ours_whole, peer, theirs_whole)


@comparison("135M", rounds=3)
def start(contest: Contest) -> Iterator[Figure]:
    """From process start to the first token with the kernels on disk, beside transformers eager."""
    # transformers is quickest in the checkpoint's own type, which it maps without a copy.
    launches = {"ours": contest.lockstep, "theirs": partial(contest.transformers, _own_dtype(contest))}
    sides = {name: partial(_seconds_from_launch, contest, launch, 1) for name, launch in launches.items()}
    results = take_turns(sides, contest.rounds)
    yield Figure(
        "Process start to first token, cached", "s", results["ours"], "transformers eager", results["theirs"], 1
    )


@comparison("135M", by_name=True)
def cold_start(contest: Contest) -> Iterator[Figure]:
    """The same with empty caches: a wheel and a checkout beside transformers eager, then both sides compiled."""
    eager = partial(contest.transformers, _own_dtype(contest))

    def race(
        measure: str, ours: Launch, peer: str, theirs: Launch, new: int, rounds: int, target: int | None
    ) -> Figure:
        launches = {"ours": ours, "theirs": theirs}
        sides = {name: partial(_seconds_when_cold, contest, launch, new) for name, launch in launches.items()}
        results = take_turns(sides, rounds)
        return Figure(f"Process start to {measure}", "s", results["ours"], peer, results["theirs"], target)

    with _installed_wheel() as site:
        wheel = partial(contest.lockstep, compile="auto", checkout=site)
        yield race("first token, cold, from a wheel", wheel, "transformers eager", eager, 1, contest.rounds, 1)
        # transformers prefills eagerly, and compiles only for the second token.
        compiled = partial(wheel, compile="aot"), "transformers compiled", partial(eager, compiled=True)
        yield race("second token, cold and compiled", *compiled, 2, 1, 1)
    checkout = partial(contest.lockstep, compile="auto")
    yield race("first token, cold, from a checkout", checkout, "transformers eager", eager, 1, 1, None)


def _seconds_when_cold(contest: Contest, launch: Launch, new: int, turn: int) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        environment = {"LOCKSTEP_CACHE_DIR": f"{empty}/lockstep", "TORCHINDUCTOR_CACHE_DIR": f"{empty}/inductor"}
        return _seconds_from_launch(contest, partial(launch, environment=environment), new, turn)


@contextmanager
def _installed_wheel() -> Iterator[Path]:
    """A folder that holds this checkout as pip installs it, and `bench` for a side to run from."""
    with tempfile.TemporaryDirectory() as site:
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True)
        Path(site, "bench").symlink_to(ROOT / "bench")
        yield Path(site)


def _own_dtype(contest: Contest) -> str:
    return contest.config.get("dtype") or contest.config.get("torch_dtype") or "float32"


@comparison("135M")
def memory(contest: Contest) -> Iterator[Figure]:
    """Resident memory beyond `import torch` after a request of 512 tokens, beside the weights and the cache."""
    script = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    baseline = int(subprocess.check_output([sys.executable, "-c", script])) / 1e6
    for weights in ("exact", "int8", "int4"):
        with contest.lockstep(weights) as ours:
            ours.call("generate", contest.passages(448), 64)
            stats, used = ours.call("stats"), ours.resident_megabytes() - baseline
        cache = cache_bytes(contest.model, stats, 512)
        needed, allowed = (stats["weight_bytes"] + cache) / 1e6, (1.25 * stats["weight_bytes"] + cache) / 1e6
        yield Figure(
            f"Resident memory, {weights}", "MB", [used], "weights + cache", [needed], at_most=round(allowed / needed, 3)
        )
