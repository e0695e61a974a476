"""What a comparison is given: one model, the shared settings, and ways to start each side at its best."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from bench import trials
from bench.material import converted, passages, text_config
from bench.sides import Side, library_version, with_libraries
from bench.trials import Settings
from bench.turns import Figure, pause, take_turns
from lockstep.apps.bench.meters import processor_name

Work = Callable[[Side, int], Any]  # It takes a side and a round's number. Round 0 only warms up.
SPEED = "tokens/s"
# For each limit of the machine: its name in the results, the unit of a billion, and the most seconds of a turn.
LIMITS = {
    "read": ("read rate", "GB/s", 4),
    "float32": ("float32 peak", "GMAC/s", 1),
    "int8": ("int8 peak", "GMAC/s", 1),
}
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # With this, malloc asks for transparent huge pages.
_LLAMA_CPP_MEMORY = [
    {"mmap": False},
    {"mmap": False, "environment": _HUGE_PAGES},
    {"mmap": True, "environment": _HUGE_PAGES},
    {"mlock": True},
]


class Comparison(NamedTuple):
    run: Callable[["Contest"], Iterator[Figure]]
    models: tuple[str, ...]
    rounds: int
    by_name: bool  # If True, a full run leaves it out.


COMPARISONS: dict[str, Comparison] = {}


def comparison(*models: str, rounds: int = 5, by_name: bool = False) -> Callable:
    def register(function: Callable[["Contest"], Iterator[Figure]]) -> Callable:
        COMPARISONS[function.__name__.replace("_", "-")] = Comparison(function, models, rounds, by_name)
        return function

    return register


class Contest(ExitStack):
    """Leaving it ends the sides that it started, except those in `kept`, which serve the model's next comparison."""

    def __init__(
        self, model: str, threads: int, rounds: int, compile: str, kept: dict[str, Side] | None = None
    ) -> None:
        super().__init__()
        self.model, self.threads, self.rounds, self.compile = model, threads, rounds, compile
        self.config = text_config(model)
        self.passages = partial(passages, model)
        self.chosen: list[Settings] = []  # The settings that won each trial.
        self._kept = {} if kept is None else kept
        self._sides: list[Side] = []
        self._others: dict[str, Callable[[], str]] = {}  # These ask the engines that are not in `_sides`.

    def side(self, peer: str, environment: dict[str, str] | None = None, **arguments: Any) -> Side:
        self._sides.append(Side(peer, environment, **{"model": self.model, "threads": self.threads} | arguments))
        return self.enter_context(self._sides[-1])

    def ran_in_process(self, *peers: Any) -> None:
        """Name the classes of `bench.peers` whose engines ran here, and not as sides."""
        self._others |= {peer.__name__: peer.instruction_set for peer in peers}

    @property
    def instruction_sets(self) -> dict[str, str]:
        """By engine. It is whole once the contest has been left."""
        sides = {side.engine: side.instruction_set for side in self._sides if side.instruction_set}
        return sides | {engine: ask() for engine, ask in self._others.items()}

    def lockstep(self, weights: str = "exact", **options: Any) -> Side:
        return self.side("ours.Lockstep", **{"weights": weights, "compile": self.compile} | options)

    def shared(self, weights: str = "exact") -> Side:
        """Lockstep with its default options. It is loaded once for all comparisons on this model, so leave it open."""
        return self._keep(weights, "ours.Lockstep", model=self.model, weights=weights, compile=self.compile)

    def _keep(self, name: str, peer: str, **arguments: Any) -> Side:
        if name not in self._kept:
            self._kept[name] = Side(peer, threads=self.threads, **arguments)
        side = self._kept[name]
        self._others[side.engine] = partial(side.call, "instruction_set")
        return side

    def transformers(self, dtype: str = "float32", **options: Any) -> Side:
        return self.side("huggingface.Transformers", dtype=dtype, **options)

    def fastest_transformers(self, purpose: str, speed: Work) -> Side:
        """bfloat16 is the faster type only on a processor that has instructions for it."""
        start = partial(self.side, "huggingface.Transformers")
        return self._start(
            start, self._trial("transformers", purpose, start, speed, {"dtype": "float32"}, [{"dtype": "bfloat16"}])
        )

    def llama_cpp(
        self, weights: str, purpose: str = "decode", speed: Work | None = None, changes: Sequence[Settings] = (),
        **options: Any,
    ) -> Side:  # fmt: skip
        """llama.cpp in its best settings for decoding. Other work goes on from there, with `changes` of its own."""
        start = partial(self.side, "llamacpp.LlamaCpp", weights=weights, **options)
        trial = partial(self._trial, "llama-cpp-python")
        switches = [{name: value} for name in ("repack", "flash_attention") for value in (False, True)]
        first = {"mmap": True, "mlock": False, "repack": True, "flash_attention": True}
        best = trial(f"{weights}, decode", start, self.decode_speed(2, 8), first, _LLAMA_CPP_MEMORY + switches)
        if speed:
            best = trial(f"{weights}, {purpose}", start, speed, best, [*switches, *changes])
        return self._start(start, best)

    def ctranslate2(self, weights: str, purpose: str, speed: Work) -> Side:
        # Left alone it takes oneDNN on AMD's processors and MKL on Intel's, and only MKL can pack weights.
        onednn = {"environment": {"CT2_USE_MKL": "0"}}
        mkl = {"environment": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}}
        start = partial(self.side, "ctranslate.CTranslate2", weights=weights)
        return self._start(start, self._trial("ctranslate2", f"{weights}, {purpose}", start, speed, onednn, [mkl]))

    def mistral_rs(self, types: Sequence[str], speed: Work) -> Side:
        """mistral.rs in the fastest of these quantised `types`."""

        def start(weights: str, dtype: str, variables: dict[str, str]) -> Side:
            return self.side("mistral.MistralRs", with_libraries("mistralrs") | variables, weights=weights, dtype=dtype)

        first = {"weights": types[0], "dtype": "F32", "variables": {}}
        changes = [{"dtype": "Auto"}, {"variables": _HUGE_PAGES}, {"variables": {"MISTRALRS_CPU_KV_F32": "1"}}]
        changes = [{"weights": name} for name in types] + changes
        return self._start(start, self._trial("mistralrs", types[0], start, speed, first, changes))

    def _trial(
        self, library: str, purpose: str, start: Callable[..., Side], speed: Work, first: Settings,
        changes: Sequence[Settings],
    ) -> Settings:  # fmt: skip
        key = f"{library} {library_version(library)}, {purpose}, on {self.threads} threads of {processor_name()}"
        find = partial(trials.best_settings, start, speed, first, changes)
        return trials.remembered(converted(self.model, "trials.json"), key, find)

    def _start(self, start: Callable[..., Side], settings: Settings) -> Side:
        side = start(**settings)
        environment = {name: value for name, value in side.environment.items() if name != "PYTHONPATH"}
        self.chosen.append({"peer": side.peer, **side.arguments, **environment})
        return side

    def race(self, work: Work, sides: Mapping[str, Side]) -> dict[str, list]:
        return take_turns({name: partial(work, side) for name, side in sides.items()}, self.rounds)

    def against(
        self, measure: str, unit: str, work: Work, ours: Side, peers: Mapping[str, tuple[Side, float | None]]
    ) -> Iterator[Figure]:
        """One figure for each peer, which is given with the least ratio that meets the target, if there is one."""
        results = self.race(work, {"Lockstep": ours} | {name: side for name, (side, _) in peers.items()})
        for name, (_, target) in peers.items():
            yield Figure(measure, unit, results["Lockstep"], name, results[name], target)

    def with_limit(self, limit: str, work: Work, side: Side) -> Callable[[int], tuple[float, float]]:
        """A turn of `side`, and straight after it one of the machine, for about as long. It gives both results."""
        machine = self._keep("machine", "machine.Machine")

        def both(turn: int) -> tuple[float, float]:
            start = perf_counter()
            result, seconds = work(side, turn), perf_counter() - start
            pause()
            return result, machine.call("rate", limit, min(seconds, LIMITS[limit][2]) if turn else 0)

        return both

    def decode_speed(self, context: int = 32, new: int = 64) -> Work:
        """Greedy tokens a second at batch 1, after the first token."""

        def work(side: Side, turn: int) -> float:
            count = new if turn else min(new, 8)
            return decode_rate(side.call("generate", self.passages(context, 1, turn), count), count)

        return work

    def decode_speed_after(self, context: int, new: int) -> Work:
        """The same after a long prompt, of which only the end changes. A side that reuses prefixes computes it once."""
        [prefix] = self.passages(context - 4)
        return lambda side, turn: decode_rate(side.call("generate", [prefix + self.passages(4, 1, turn)[0]], new), new)

    def prefill_speed(self, length: int) -> Work:
        """Prompt tokens a second, up to the first new token."""

        def work(side: Side, turn: int) -> float:
            count = length if turn else min(length, 32)
            return count / side.call("generate", self.passages(count, 1, turn), 1)["total"]

        return work

    def throughput(self, batch: int, context: int, new: int, **options: Any) -> Work:
        """New tokens a second over whole requests, prefill included."""

        def work(side: Side, turn: int) -> float:
            count = new if turn else min(new, 4)
            reply = side.call("generate", self.passages(context, batch, turn), count, **options)
            if (lengths := list(map(len, reply["tokens"]))) != [count] * batch:
                raise RuntimeError(f"{side.engine} made {lengths} tokens, not {count} for each of {batch} requests")
            return batch * count / reply["total"]

        return work


def decode_rate(reply: dict[str, Any], new: int) -> float:
    return (new - 1) / (reply["total"] - reply["first"])


def share(measure: str, limit: str, rounds: list[tuple[float, float]], cost: float, target: float | None) -> Figure:
    """A figure from the turns of `Contest.with_limit`. `cost` is the bytes or multiply-adds in a unit of the work."""
    name, unit, _ = LIMITS[limit]
    ours, theirs = [speed * cost / 1e9 for speed, _ in rounds], [rate / 1e9 for _, rate in rounds]
    return Figure(measure, unit, ours, name, theirs, target)
