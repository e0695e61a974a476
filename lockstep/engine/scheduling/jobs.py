"""What the scheduler runs. A job is a generator that yields the tokens to feed and is sent the rows computed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from lockstep.engine.layout import CAUSAL, Layout
from lockstep.engine.parallel.logits import SplitLogits
from lockstep.engine.runner.runner import Outputs
from lockstep.engine.slots import Slot

_Result = TypeVar("_Result")


class Sampling(NamedTuple):
    """One row's arguments for the fused sampler. The default is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: int = 0


@dataclass(slots=True)
class Feed:
    """Cut `slot` back to `start` tokens and append `tokens`. From 0, a prefix that any slot holds is reused."""

    slot: Slot
    start: int
    tokens: list[int]
    wanted: int = 1  # How many of the last tokens get logits and a sampled token.
    sampling: Sampling = Sampling()  # noqa: RUF009
    inspected: int = 0  # How many of the last tokens get hidden states.
    layout: Layout = CAUSAL
    prefill: bool = False  # Given text, for the statistics.
    continues: bool = False  # The next feed will most likely be just the sampled token.


class Rows(NamedTuple):
    """A feed's share of a step's outputs."""

    outputs: Outputs
    wanted: range
    inspected: range

    def drawn(self, row: int) -> tuple[int, list[float]]:
        """The sampled token, and its log-probability in each mode."""
        return self.outputs.tokens[self.wanted[row]], self.outputs.logprobs[self.wanted[row]]

    @property
    def logits(self) -> Tensor:
        return self.outputs.logits[self.wanted.start : self.wanted.stop]

    @property
    def held_logits(self) -> Tensor | SplitLogits:
        """`logits`, but not gathered if they are split over ranks."""
        logits = self.outputs.logits
        return logits.narrow(self.wanted) if isinstance(logits, SplitLogits) else self.logits

    @property
    def summary(self) -> Tensor:
        return self.outputs.summary[self.wanted.start : self.wanted.stop]

    @property
    def states(self) -> Tensor:
        assert self.outputs.states is not None
        return self.outputs.states[self.inspected.start : self.inspected.stop]


Steps = Generator[Sequence[Feed], Sequence[Rows], _Result]


class Job(ABC, Generic[_Result]):
    """Jobs start in order, once `least_slots` are free, and get up to `most_slots`."""

    least_slots = most_slots = 1
    prompt: Sequence[int] = ()  # With `layout`, helps to pick a slot.
    layout = CAUSAL
    deadline: float | None = None  # On the `time.perf_counter` clock.

    def __init__(self, group: object = None) -> None:
        self.group = group or object()
        self.future: Future[_Result] = Future()

    @abstractmethod
    def steps(self, slots: list[Slot]) -> Steps[_Result]: ...

    def interrupted(self, reason: str, error: Exception | None) -> _Result:
        """The result of a job that was cancelled, timed out or failed, perhaps before it began."""
        raise error or CancelledError(f"the request ended early: {reason}")


class Routine(Job[_Result]):
    """A job that is only its generator."""

    def __init__(
        self, steps: Callable[[list[Slot]], Steps[_Result]], least_slots: int = 1, most_slots: int = 1
    ) -> None:
        super().__init__()
        self._steps, self.least_slots, self.most_slots = steps, least_slots, most_slots

    def steps(self, slots: list[Slot]) -> Steps[_Result]:
        return self._steps(slots)


def call_with_slots(function: Callable[[], _Result], slots: int) -> Job[_Result]:
    """Run `function` between steps. With every slot, it waits for running jobs and holds back later ones."""

    def steps(_: list[Slot]) -> Steps[_Result]:
        yield from ()
        return function()

    return Routine(steps, slots, slots)
