"""Keeps many rows running at once, and hands back their results in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from lockstep.apps.batch.rows import Fields, Row
from lockstep.apps.batch.tasks import Pending

Results = Generator[tuple[Row, Fields], None, None]

# Rows that are read ahead for each one that runs. The batch stays full unless a row takes this many times as long
# as the others.
LOOKAHEAD = 64


def run_concurrently(rows: Iterable[Row], run: Callable[[Row], Fields], width: int) -> Results:
    """`run` on `width` rows at a time. The next row starts as soon as any one ends, not only the oldest."""
    pool, room = ThreadPoolExecutor(width, "lockstep-row"), threading.Semaphore(width * LOOKAHEAD)
    started: SimpleQueue[tuple[Row, Future[Fields]] | Exception | None] = SimpleQueue()

    def read() -> None:
        try:
            for row in rows:
                room.acquire()
                started.put((row, pool.submit(run, row)))
        except Exception as error:  # The rows before it still count.
            started.put(error)
        started.put(None)

    # A thread of its own reads, so that finished rows do not wait for a slow pipe.
    threading.Thread(target=read, name="lockstep-reader", daemon=True).start()
    try:
        for item in iter(started.get, None):
            if isinstance(item, Exception):
                raise item
            row, future = item
            yield row, future.result()
            room.release()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        room.release()  # The reader then finds the pool shut, and ends.


def run_in_step(rows: Iterable[Row], start: Callable[[Row], Pending], width: int) -> Results:
    """Start rows ahead of the awaited one, from this thread alone, so that the calls never depend on timing."""
    started: deque[tuple[Row, Pending]] = deque()

    def finish(leaving: int) -> Results:
        while len(started) > leaving:
            row, wait = started.popleft()
            yield row, wait()

    for row in rows:
        started.append((row, start(row)))
        yield from finish(width * LOOKAHEAD)
    yield from finish(0)
