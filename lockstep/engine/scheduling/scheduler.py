"""Admits jobs to cache slots, steps them together and retires them. It knows no decoding method."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lockstep.engine.scheduling.batching import Progress, pack
from lockstep.engine.scheduling.jobs import Job, Rows, Steps
from lockstep.engine.slots import Lane, Slot, reusable


@dataclass(slots=True)
class _Running:
    slots: list[Slot]
    steps: Steps[Any]
    rows: dict[Progress, Rows | None] = field(default_factory=dict)  # For each feed that it last yielded.


class Scheduler:
    """Used from one thread."""

    def __init__(self, lane: Lane, chunk: int, counts: Counter[str]) -> None:
        self.lane, self.chunk, self.counts = lane, chunk, counts
        self.queued: OrderedDict[Job[Any], None] = OrderedDict()  # A dict is slow to find its first after removals.
        self.running: dict[Job[Any], _Running] = {}
        self.free = list(lane.slots)  # Least recently used first.
        self._waiting: dict[Lane, dict[Progress, Job[Any]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.running or self.queued)

    def submit(self, job: Job[Any]) -> None:
        self.queued[job] = None

    def interrupt(self, job: Job[Any], reason: str, error: Exception | None = None) -> None:
        """End `job` now, unless it has ended."""
        if job in self.running or job in self.queued:
            self._retire(job, lambda: job.interrupted(reason, error), failed=error is not None)

    def step(self) -> None:
        """Admit what fits, and run one pass on each lane that has work."""
        while self.queued and (job := next(iter(self.queued))).least_slots <= len(self.free):
            del self.queued[job]
            slots = self._claim(job)
            self.running[job] = _Running(slots, job.steps(slots))
            self._resume(job, None)
        drafting = False
        for lane, waiting in list(self._waiting.items()):
            if lane is not self.lane and waiting:
                # Drafts come a token at a time. Letting them all finish keeps the main model's batch whole.
                drafting = self._run(lane, waiting) < self.chunk and bool(waiting)
        if not drafting and (waiting := self._waiting.get(self.lane, {})):
            self._run(self.lane, waiting)

    def _claim(self, job: Job[Any]) -> list[Slot]:
        def loss(slot: Slot) -> int:
            """Prefer a slot that mostly holds this prompt, or that holds nothing worth keeping."""
            held = reusable(slot, job.prompt, job.layout, job.group)
            return -held if 2 * held >= len(slot.tokens) or not slot.shared else 1

        # With nothing to keep, staying in the same slots touches the least memory.
        order = self.free if self.lane.share_prefixes else sorted(self.free, key=lambda slot: slot.number)
        slots = sorted(order, key=loss)[: job.most_slots]
        self.free = [slot for slot in self.free if slot not in slots]
        return slots

    def _run(self, lane: Lane, waiting: dict[Progress, Job[Any]]) -> int:
        """Run one pass, and return its number of tokens."""
        try:
            work, pieces = pack(list(waiting), self.chunk, self.counts)
            outputs = lane.run(work)
        except Exception as error:
            for job in list(waiting.values()):
                self.interrupt(job, "error", error)
            return 0
        for piece in pieces:
            progress, feed, done = piece.progress, piece.progress.feed, piece.progress.done or 0
            feed.slot.tokens += feed.tokens[done : done + piece.count]
            progress.done = done + piece.count
            if feed.prefill:
                self.counts["prefill_tokens"] += piece.count
            if not progress.left:
                job = waiting.pop(progress)
                rows = self.running[job].rows
                rows[progress] = Rows(outputs, piece.wanted, piece.inspected)
                if None not in rows.values():
                    self._resume(job, list(rows.values()))
        return len(work.ids)

    def _resume(self, job: Job[Any], rows: Any) -> None:
        running = self.running[job]
        try:
            feeds = running.steps.send(rows)
        except StopIteration as finished:
            result = finished.value
            self._retire(job, lambda: result)
        except Exception as error:
            self.interrupt(job, "error", error)
        except BaseException as error:  # Such as `sys.exit` in a callback, which must not end this thread.
            self.interrupt(job, "error", RuntimeError(f"a callback raised {error!r}"))
        else:
            running.rows = {}
            for feed in feeds:
                progress = Progress(feed, job.group)
                running.rows[progress] = None
                self._waiting.setdefault(feed.slot.lane, {})[progress] = job

    def _retire(self, job: Job[Any], result: Callable[[], Any], failed: bool = False) -> None:
        """Free the job's slots, and only then let its caller go on."""
        self.queued.pop(job, None)
        if running := self.running.pop(job, None):
            running.steps.close()
            for progress in running.rows:
                self._waiting[progress.feed.slot.lane].pop(progress, None)
            if failed:
                for slot in running.slots:
                    slot.clear()
            self.free += running.slots
        try:
            value = result()
        except Exception as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(value)
