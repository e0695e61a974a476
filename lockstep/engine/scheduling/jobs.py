"""What the scheduler runs. A job is a generator that yields feeds, and is sent a `Rows` for each when all are done.

Greedy decoding for ever would be:

    sequence = Sequence(cache, self.owner, prompt)
    while True:
        [rows] = yield [Feed(sequence)]
        sequence.append(rows.tokens)
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from lockstep.engine.cache.sequence import Owner, Sequence
from lockstep.engine.runner.rows import Redraw, Rows
from lockstep.kernels.ops.sample import Sampling
from lockstep.support.errors import EngineClosedError

_Result = TypeVar("_Result")


@dataclass(slots=True, eq=False)
class Feed:
    """Asks that all of a sequence be computed, and for the outputs of its last tokens."""

    sequence: Sequence
    logit_rows: int = 1  # So many of the last tokens get logits, and a token sampled from them.
    state_rows: int = 0  # This many of them get hidden states.
    sampling: Sampling = Sampling()  # noqa: RUF009
    given: bool = False  # True if the new tokens came from the caller. They then count as prefill in `stats()`.
    continues: bool = False  # True if the next feed will most likely add just the sampled or redrawn token.
    is_last: bool = False  # True if no feed will follow, so that the next pass need not wait for the job.
    redraws: tuple[Redraw, ...] = ()  # They are for the first logit rows. Those of a whole pass are drawn together.

    @property
    def rows(self) -> int:
        return max(self.logit_rows, self.state_rows, 1)

    @property
    def left(self) -> int:
        return len(self.sequence.tokens) - self.sequence.computed


Steps = Generator[list[Feed], list[Rows], _Result]


class _ClosedMidwayError(EngineClosedError, CancelledError):
    """The engine closed before a job had a result. asyncio would take a plain `CancelledError` for its task's own."""


class Job(ABC, Generic[_Result]):
    """The work of one request, as a generator of feeds, with the future that gets its result.

    Its `width` is the most feeds that it yields at once. The widths of running jobs add up to `max_batch` at most.
    Jobs start in order, as soon as there is room for `least_width`, and get up to `most_width`.
    """

    least_width = most_width = width = 1
    deadline: float | None = None  # It is on the clock of `time.perf_counter`.

    def __init__(self, family: Hashable = None) -> None:
        self.owner = Owner(family)
        self.future: Future[_Result] = Future()
        self.ended = False

    @abstractmethod
    def steps(self) -> Steps[_Result]: ...

    def can_start(self, free_width: int) -> bool:
        return self.least_width <= free_width

    def interrupted(self, reason: str, error: Exception | None) -> _Result:
        """The result of a job that was cancelled, timed out or failed, perhaps before it began."""
        raise error or _ClosedMidwayError("the engine was closed before the request ended")

    def end(self, result: Callable[[], _Result]) -> None:
        """Let the caller go on, with what `result` returns or raises. Only the first call counts."""
        if self.ended:
            return
        self.ended = True
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            settle = partial(self.future.set_result, result())
        except Exception as error:
            settle = partial(self.future.set_exception, error)
        try:
            settle()
        except BaseException:  # A future logs what its callbacks raise, but lets `sys.exit` through.
            logging.getLogger(__name__).exception("a future's callback failed")


class Call(Job[_Result]):
    """Runs `function` between two passes. At the full `width`, it waits for running jobs and holds back later ones."""

    def __init__(self, function: Callable[[], _Result], width: int) -> None:
        super().__init__()
        self._function, self.least_width, self.most_width = function, width, width

    def steps(self) -> Steps[_Result]:
        yield from ()
        return self._function()


class CarefulCall(Call[_Result]):
    """A call that waits for running jobs only if it `disturbs` them, which is asked when its turn has come."""

    def __init__(self, function: Callable[[], _Result], width: int, disturbs: Callable[[], bool]) -> None:
        super().__init__(function, width)
        self._disturbs = disturbs

    def can_start(self, free_width: int) -> bool:
        return super().can_start(free_width) or not self._disturbs()
