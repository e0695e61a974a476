"""Keeps the ranks' schedulers identical, although calls reach each at a different moment."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from lockstep.engine.scheduling.jobs import Job
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.worker import Worker
from lockstep.models.sharding.ranks import RankError, Ranks
from lockstep.support.progress import showing_progress

_Result = TypeVar("_Result")
_REASONS = ("cancelled", "timeout")
_IDLE_SECONDS = 0.5  # Idle ranks still confer this often, so that none waits long enough to time out.


class RankWorker(Worker):
    """Commands only take note, and before each step the ranks agree on what to do about them.

    Jobs are known by their order of arrival. One starts when every rank has it, and ends when any rank says so.
    """

    def __init__(self, make_scheduler: Callable[[], Scheduler], release: Callable[[], None], ranks: Ranks) -> None:
        self._ranks = ranks
        self._numbers: WeakKeyDictionary[Job[Any], int] = WeakKeyDictionary()
        self._held: deque[Job[Any]] = deque()  # These wait until the other ranks have them too.
        self._submitted = 0
        self._ending: dict[Job[Any], str] = {}
        super().__init__(showing_progress(ranks.rank == 0)(make_scheduler), release)

    def run(self, jobs: Sequence[Job[_Result]]) -> list[_Result]:
        results = super().run(jobs)
        for result in results:
            if isinstance(error := getattr(result, "error", None), RankError):
                raise error  # It is not one request's failure, so a batch does not go on past it.
        return results

    def _work(self) -> None:
        try:
            while True:
                self._take_commands(wait=not (self.scheduler.busy or self._held))
                self._expire()
                self._agree()
                self.scheduler.step()
        except Exception as cause:
            self._ranks.leave(cause)
        # The engine stays open, since a rank that is ahead may close while this one still reads its results.
        self._end_all()
        while self._serving:
            self._commands.get()()
            self._end_all()

    def _take_commands(self, wait: bool) -> None:
        with suppress(Empty):
            if wait:
                self._commands.get(timeout=_IDLE_SECONDS)()
            while not self._commands.empty():
                self._commands.get()()

    def _agree(self) -> None:
        scheduler = self.scheduler
        self._ending = {job: reason for job, reason in self._ending.items() if not job.ended}
        state = self._submitted, len(scheduler.running), len(scheduler.queued)
        held, ending, serving = self._ranks.confer(state, len(self._held), len(self._ending), self._serving)
        if not all(serving):
            raise self._ranks.leave(f"rank {serving.index(False)} has closed its engine")
        self._submit(min(held))
        if any(ending):
            self._end_together(max(ending))

    def _end_together(self, most: int) -> None:
        own = [(self._numbers[job], _REASONS.index(reason)) for job, reason in self._ending.items()]
        proposals = self._ranks.stack(torch.tensor(own + [(-1, 0)] * (most - len(own)), device="cpu"), "control")
        jobs = {self._numbers[job]: job for job in self.scheduler.jobs}
        for number, reason in proposals.flatten(0, 1).tolist():
            if number in jobs:
                self.scheduler.interrupt(jobs[number], _REASONS[reason])

    def _end_all(self) -> None:
        self._submit(len(self._held))
        self._ending.clear()
        for job in self.scheduler.jobs:
            if self._serving:
                self.scheduler.interrupt(job, "error", self._ranks.leave("the ranks have parted"))
            else:
                self.scheduler.interrupt(job, "cancelled")

    def _submit(self, count: int) -> None:
        for _ in range(count):
            self.scheduler.submit(self._held.popleft())
        self._submitted += count

    def _enqueue(self, job: Job[Any]) -> None:
        self._numbers[job] = self._submitted + len(self._held)
        self._held.append(job)

    def _interrupt(self, job: Job[Any], reason: str) -> None:
        if job in self._numbers:
            self._ending.setdefault(job, reason)

    def _stop(self) -> None:
        self._serving = False
