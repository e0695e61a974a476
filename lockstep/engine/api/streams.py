"""Streams of chunks. They buffer without limit, so decoding never waits for a reader."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from lockstep.engine.api.results import Chunk
from lockstep.engine.scheduling.jobs import Job
from lockstep.engine.scheduling.worker import Worker
from lockstep.support.checks import number

_Item = Chunk | BaseException  # A job's error follows its last chunk, so it is read only if there was none.


@dataclass
class Outlet:
    """Where a job sends its chunks, if anyone reads them."""

    send: Callable[[Chunk], None] | None = None
    interval: float = 0.0  # For this many seconds after a chunk with text, tokens are gathered for the next.


class _Cancellable:
    def __init__(
        self, job: Job[Any], outlet: Outlet, worker: Worker, engine: object, put: Callable[[_Item], None]
    ) -> None:
        """`job` is still to be submitted. The stream keeps `engine`, which closes when it is dropped."""
        self._outlet, self._worker, self._engine, self._finished = outlet, worker, engine, False
        self._cancel = weakref.finalize(self, worker.cancel, job)
        outlet.send = put
        job.future.add_done_callback(partial(_put_error, put))

    @property
    def interval(self) -> float:
        """Set it to gather tokens for that many seconds into one chunk. The first text and the end never wait."""
        return self._outlet.interval

    @interval.setter
    def interval(self, seconds: float) -> None:
        self._outlet.interval = number("interval", seconds, 0)

    def cancel(self) -> None:
        """End the request within a step, from any thread. The last chunk still arrives."""
        self._cancel()

    def _pass_on(self, chunk: _Item) -> Chunk:
        if isinstance(chunk, BaseException) or chunk.completion is not None:
            self._finished = True
            self._cancel.detach()
        if isinstance(chunk, BaseException):
            raise chunk
        return chunk


def _put_error(put: Callable[[_Item], None], ended: Future[Any]) -> None:
    if error := ended.exception():
        put(error)


class Stream(_Cancellable):
    """An iterator of `Chunk`s. Dropping it, or leaving its `with` block, cancels the request."""

    def __init__(self, job: Job[Any], outlet: Outlet, worker: Worker, engine: object) -> None:
        self._chunks: SimpleQueue[_Item] = SimpleQueue()
        super().__init__(job, outlet, worker, engine, self._chunks.put)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._finished:
            raise StopIteration
        self._worker.check_process()
        try:
            return self._pass_on(self._chunks.get())
        except KeyboardInterrupt:
            self.cancel()
            raise

    def close(self) -> None:
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class _Mailbox:
    """Carries chunks from the compute thread to whichever event loop waits for them."""

    def __init__(self) -> None:
        self._chunks: deque[_Item] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, chunk: _Item) -> None:
        self._chunks.append(chunk)
        if waiter := self._waiter:
            with suppress(RuntimeError):  # The loop has closed.
                waiter.get_loop().call_soon_threadsafe(partial(_wake, waiter))

    async def get(self) -> _Item:
        while not self._chunks:
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                if not self._chunks:  # One may have come just before the waiter was in place.
                    await self._waiter
            finally:
                self._waiter = None
        return self._chunks.popleft()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class AsyncStream(_Cancellable):
    """An async iterator of `Chunk`s. Dropping it, or cancelling the task that awaits it, cancels the request."""

    def __init__(self, job: Job[Any], outlet: Outlet, worker: Worker, engine: object) -> None:
        self._chunks = _Mailbox()
        super().__init__(job, outlet, worker, engine, self._chunks.put)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._finished:
            raise StopAsyncIteration
        self._worker.check_process()
        try:
            return self._pass_on(await self._chunks.get())
        except asyncio.CancelledError:
            self.cancel()
            raise

    async def aclose(self) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
