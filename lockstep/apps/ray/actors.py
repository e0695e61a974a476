"""Engines in Ray actors, fed row by row from one process. This is what `--ray` runs on.

A Ray Data job cannot stream from a file or a pipe that only the driver can read.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from lockstep.apps.batch.rows import Row
from lockstep.apps.batch.tasks import Pending, Task
from lockstep.apps.ray.cluster import connect
from lockstep.apps.ray.placement import place
from lockstep.apps.ray.worker import EngineWorker, worker_options

# A row is sent again this many times after its worker died, so that one which kills workers cannot do so for ever.
RETRIES = 5


class Actors:
    """With `width` rows running at once, the batch of every engine is full."""

    def __init__(self, handles: list[Any], max_batch: int) -> None:
        self.count, self.width = len(handles), len(handles) * max_batch
        self.stats: dict[str, Any] = _wait([handle.stats.remote() for handle in handles])[0]
        self._free_places: SimpleQueue[Any] = SimpleQueue()
        for handle in handles * max_batch:
            self._free_places.put(handle)

    def start(self, row: Row) -> Pending:
        handle = self._free_places.get()
        call = handle.run.remote(row)
        future = call.future()
        future.add_done_callback(lambda _: self._free_places.put(handle))
        return Pending([future], partial(_wait, call))


@contextmanager
def engine_actors(task: Task, options: Mapping[str, Any], workers: int | None, address: str | None) -> Iterator[Actors]:
    """Ray restarts an actor that dies, and repeats the calls that it had not answered."""
    with connect(address):
        placement = place(workers, options)
        actor: Any = ray.remote(EngineWorker).options(
            num_cpus=placement.cores, num_gpus=placement.gpus, max_concurrency=options["max_batch"],
            max_restarts=-1, max_task_retries=RETRIES, scheduling_strategy="SPREAD",
        )  # fmt: skip
        handles = [actor.remote(task, worker_options(options, placement.threads)) for _ in range(placement.workers)]
        try:
            yield Actors(handles, options["max_batch"])
        finally:
            for handle in handles:
                ray.kill(handle)


def _wait(calls: Any) -> Any:
    try:
        return ray.get(calls)
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        raise RuntimeError(f"a Ray worker was lost for good: {str(error).strip().splitlines()[0]}") from error
