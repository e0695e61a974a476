"""Keeps many rows running at once, and hands back their results in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from lockstep.apps.batch.rows import Fields, Row
from lockstep.apps.batch.tasks import Pending

Results = Generator[tuple[Row, Fields], None, None]

# This many rows are read ahead for each one that runs. The batch stays full unless a row takes this many times as
# long as the others.
LOOKAHEAD = 64


def run_concurrently(rows: Iterable[Row], start: Callable[[Row], Pending], width: int) -> Results:
    """Keep `width` rows running. The next row starts as soon as any one ends, not only the oldest."""
    running, room = threading.Semaphore(width), threading.Semaphore(width * LOOKAHEAD)
    started: SimpleQueue[tuple[Row, Pending] | Exception | None] = SimpleQueue()
    closed = threading.Event()

    def read() -> None:
        try:
            for row in rows:
                room.acquire()
                running.acquire()
                if closed.is_set():
                    return
                started.put((row, pending := start(row)))
                _after_all(list(pending.futures), running.release)
        except Exception as error:  # The rows before it still count.
            started.put(error)
        started.put(None)

    # A thread of its own reads, so that finished rows do not wait for a slow pipe.
    threading.Thread(target=read, name="lockstep-reader", daemon=True).start()
    try:
        for item in iter(started.get, None):
            if isinstance(item, Exception):
                raise item
            row, pending = item
            yield row, pending.result()
            room.release()
    finally:
        closed.set()
        room.release()
        running.release()


def _after_all(futures: list[Future[Any]], function: Callable[[], None]) -> None:
    while futures and futures[-1].done():
        futures.pop()
    if futures:
        futures[-1].add_done_callback(lambda _: _after_all(futures, function))
    else:
        function()


def run_in_step(rows: Iterable[Row], start: Callable[[Row], Pending], width: int) -> Results:
    """Start rows ahead of the awaited one, from this thread alone, so that the calls never depend on timing."""
    started: deque[tuple[Row, Pending]] = deque()

    def finish(leaving: int) -> Results:
        while len(started) > leaving:
            row, pending = started.popleft()
            yield row, pending.result()

    for row in rows:
        started.append((row, start(row)))
        yield from finish(width * LOOKAHEAD)
    yield from finish(0)
