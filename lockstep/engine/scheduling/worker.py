"""The one thread that computes for an engine. Other threads reach it through a queue."""

import heapq
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from lockstep.engine.scheduling.jobs import Job
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.support.errors import EngineClosedError, EngineFailedError

_Result = TypeVar("_Result")


class Worker:
    """Runs commands from other threads, and steps the scheduler whenever there is no command."""

    def __init__(self, make_scheduler: Callable[[], Scheduler], release: Callable[[], None]) -> None:
        """Start the thread, and wait for it to call `make_scheduler`. It calls `release` when it ends."""
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._deadlines: list[tuple[float, int, weakref.ref[Job[Any]]]] = []
        self._order = itertools.count()
        self._lock = threading.RLock()  # It keeps a submission from slipping in behind the last command.
        self._jobs: weakref.WeakSet[Job[Any]] = weakref.WeakSet()  # Should the thread fail, these are told.
        self._failure: BaseException | None = None
        self._pid, self._closed, self._serving = os.getpid(), False, True
        started: Future[Scheduler] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(make_scheduler, release, started), name="lockstep", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except KeyboardInterrupt:
            self._commands.put(self._stop)
            raise

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("an Engine does not survive a fork: load one in the child, or use the spawn method")

    def check_open(self) -> None:
        self.check_process()
        if self._closed:
            raise EngineClosedError("the engine is closed") if self._failure is None else _failed(self._failure)

    def submit(self, jobs: Sequence[Job[Any]]) -> None:
        self.check_open()
        if threading.current_thread() is self._thread:
            raise RuntimeError("a callback cannot make requests to the engine that is calling it")
        with self._lock:
            self.check_open()
            self._jobs.update(jobs)
            self._commands.put(partial(self._accept, jobs))

    def start(self, jobs: Sequence[Job[_Result]], engine: object) -> list[Future[_Result]]:
        """Submit `jobs`. Cancelling a future ends its job, and `engine` is kept until all are done."""
        for job in jobs:
            job.future.add_done_callback(partial(self._future_done, weakref.ref(job), [engine]))
        self.submit(jobs)
        return [job.future for job in jobs]

    def run(self, jobs: Sequence[Job[_Result]]) -> list[_Result]:
        """Submit `jobs` and wait for them. Ctrl-C or a failure cancels the rest."""
        try:
            self.submit(jobs)
            return [job.future.result() for job in jobs]
        except BaseException:
            for job in jobs:
                self.cancel(job)
            raise

    def cancel(self, job: Job[Any]) -> None:
        """End `job` before the next pass. Any thread may call this, even in a finalizer."""
        if not self._closed:
            self._commands.put(partial(self._interrupt, job, "cancelled"))

    def close(self) -> None:
        """Cancel every job, and wait for the thread to end."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed = True
            self._commands.put(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def abandon(self, failure: Exception) -> None:
        """Close from within a job, and end the jobs that wait behind it with `failure`."""
        self.close()
        for job in list(self.scheduler.queued):
            self.scheduler.interrupt(job, "error", failure)

    def _serve(
        self, make_scheduler: Callable[[], Scheduler], release: Callable[[], None], started: Future[Scheduler]
    ) -> None:
        try:
            self.scheduler = make_scheduler()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(self.scheduler)
        try:
            self._work()
        except BaseException as error:
            self._fail(error)
        del self.scheduler
        release()  # Here and not in `close`, which a callback may call in the middle of a step.

    def _fail(self, cause: BaseException) -> None:
        """End every job, without a look at the scheduler, whose state can no longer be trusted."""
        with self._lock:
            self._failure, self._closed = cause, True
        for job in list(self._jobs):
            job.end(partial(job.interrupted, "error", _failed(cause)))

    def _future_done(self, job: weakref.ref[Job[Any]], kept: list[object], future: Future[Any]) -> None:
        if future.cancelled() and (alive := job()):
            self.cancel(alive)
        kept.clear()  # A future never lets go of its callbacks.

    def _work(self) -> None:
        while self._serving:
            if not self._commands.empty() or not self.scheduler.busy:
                self._commands.get()()
            else:
                self._expire()
                self.scheduler.step()

    def _accept(self, jobs: Sequence[Job[Any]]) -> None:
        if len(self._deadlines) > 2 * (len(self.scheduler.queued) + len(self.scheduler.running)) + 64:
            self._deadlines = sorted(entry for entry in self._deadlines if (job := entry[2]()) and not job.ended)
        for job in jobs:
            self._enqueue(job)
            if job.deadline is not None:
                heapq.heappush(self._deadlines, (job.deadline, next(self._order), weakref.ref(job)))

    def _enqueue(self, job: Job[Any]) -> None:
        self.scheduler.submit(job)

    def _interrupt(self, job: Job[Any], reason: str) -> None:
        self.scheduler.interrupt(job, reason)

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.perf_counter():
            if job := heapq.heappop(self._deadlines)[2]():
                self._interrupt(job, "timeout")

    def _stop(self) -> None:
        self._serving = False
        for job in self.scheduler.jobs:
            self.scheduler.interrupt(job, "cancelled")


def _failed(cause: BaseException) -> EngineFailedError:
    error = EngineFailedError(f"the engine's compute thread has failed: {cause!r}")
    error.__cause__ = cause
    return error
