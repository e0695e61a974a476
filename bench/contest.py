"""What a comparison is given: one model, the shared settings, and ways to start each side at its best."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from time import perf_counter
from typing import Any

from bench.material import passages, text_config
from bench.sides import Side
from bench.turns import Figure, take_turns

Work = Callable[[Side, int], Any]  # Of a side and a round's number.
COMPARISONS: dict[str, tuple[Callable[["Contest"], Iterator[Figure]], tuple[str, ...]]] = {}


def comparison(*default_models: str) -> Callable:
    def register(function: Callable[["Contest"], Iterator[Figure]]) -> Callable:
        COMPARISONS[function.__name__.replace("_", "-")] = function, default_models
        return function

    return register


class Contest(ExitStack):
    """Leaving it ends the sides that it started."""

    def __init__(self, model: str, threads: int, rounds: int, compile: str) -> None:
        super().__init__()
        self.model, self.threads, self.rounds, self.compile = model, threads, rounds, compile
        self.config = text_config(model)
        self.max_positions = self.config.get("max_position_embeddings") or self.config["n_positions"]
        self.passages = partial(passages, model)
        self.chosen: list[dict[str, Any]] = []  # The settings that won each trial.
        self._sides: list[Side] = []
        self._in_process: list[Any] = []

    def side(self, peer: str, environment: dict[str, str] | None = None, **arguments: Any) -> Side:
        self._sides.append(Side(peer, environment, **{"model": self.model, "threads": self.threads} | arguments))
        return self.enter_context(self._sides[-1])

    def ran_in_process(self, *peers: Any) -> None:
        """Name the classes of `bench.peers` whose engines ran here, and not as sides."""
        self._in_process += peers

    @property
    def instruction_sets(self) -> dict[str, str]:
        """By engine. It is whole once the contest has been left."""
        sides = {side.peer.split(".")[1]: side.instruction_set for side in self._sides if side.instruction_set}
        return sides | {peer.__name__: peer.instruction_set() for peer in self._in_process}

    def lockstep(self, weights: str = "exact", **options: Any) -> Side:
        return self.side("ours.Lockstep", **{"weights": weights, "compile": self.compile} | options)

    def transformers(self, dtype: str = "float32", **options: Any) -> Side:
        return self.side("huggingface.Transformers", dtype=dtype, **options)

    def llama_cpp(self, weights: str, speed: Work, micro_batches: Sequence[int] = (512,), **options: Any) -> Side:
        """A trial chooses flash attention on or off, and one of `micro_batches`, whose default is llama.cpp's own."""
        start = partial(self.side, "llamacpp.LlamaCpp", weights=weights, **options)
        settings = product((False, True), micro_batches)
        return self._fastest([start(flash_attention=flash, micro_batch=size) for flash, size in settings], speed)

    def ctranslate2(self, weights: str, speed: Work) -> Side:
        # Left alone it takes oneDNN on AMD's processors and MKL on Intel's, and only MKL can pack weights.
        libraries = [{"CT2_USE_MKL": "0"}, {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}]
        return self._fastest([self.side("ctranslate.CTranslate2", each, weights=weights) for each in libraries], speed)

    def _fastest(self, candidates: list[Side], speed: Work) -> Side:
        def trial(side: Side) -> float:
            speeds, start = [], perf_counter()
            while len(speeds) < 3 and perf_counter() - start < 1.5:
                speeds.append(speed(side, self.rounds + 1 + len(speeds)))
            return max(speeds)

        *slower, best = sorted(candidates, key=trial)
        for side in slower:
            side.close()
        self.chosen.append({"peer": best.peer, **best.arguments, **best.environment})
        return best

    def race(self, work: Work, sides: Mapping[str, Side]) -> dict[str, list]:
        return take_turns({name: partial(work, side) for name, side in sides.items()}, self.rounds)

    def against(
        self, measure: str, unit: str, work: Work, ours: Side, peers: Mapping[str, tuple[Side, float | None]]
    ) -> Iterator[Figure]:
        """One figure for each peer, which is given with the least ratio that meets the target, if there is one."""
        results = self.race(work, {"Lockstep": ours} | {name: side for name, (side, _) in peers.items()})
        for name, (_, target) in peers.items():
            yield Figure(measure, unit, results["Lockstep"], name, results[name], target)

    def decode_speed(self, context: int = 32, new: int = 64) -> Work:
        """Greedy tokens a second at batch 1, after the first token."""
        return lambda side, turn: decode_rate(side.call("generate", self.passages(context, 1, turn), new))

    def prefill_speed(self, length: int = 512) -> Work:
        """Prompt tokens a second, up to the first new token."""
        return lambda side, turn: length / side.call("generate", self.passages(length, 1, turn), 1)["total"]

    def throughput(self, batch: int, context: int, new: int, **options: Any) -> Work:
        """New tokens a second over whole requests, prefill included."""

        def work(side: Side, turn: int) -> float:
            reply = side.call("generate", self.passages(context, batch, turn), new, **options)
            return sum(map(len, reply["tokens"])) / reply["total"]

        return work


def decode_rate(reply: dict[str, Any]) -> float:
    return (len(reply["tokens"][0]) - 1) / (reply["total"] - reply["first"])
