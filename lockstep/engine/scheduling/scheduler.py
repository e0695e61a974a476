"""Admits jobs in order, steps them together and retires them. It knows no decoding method."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.engine.cache.sequence import Owner
from lockstep.engine.cache.storage import Cache
from lockstep.engine.runner.passes import Pass, Run
from lockstep.engine.runner.rows import QueuedRows, Rows
from lockstep.engine.scheduling.ahead import Flight, Guesses
from lockstep.engine.scheduling.batching import Batch, Batcher, Shares
from lockstep.engine.scheduling.jobs import Feed, Job, Steps


@dataclass(slots=True)
class _Running:
    job: Job[Any]
    steps: Steps[Any]
    rows: dict[Feed, Rows | None] = field(default_factory=dict)  # It has an entry for each feed that was last yielded.
    waiting: int = 0  # So many of those have no rows yet.


class Scheduler:
    """Holds the queued and the running jobs. Only the compute thread uses it.

    `models` has the model's cache and runner, and then the draft model's.
    """

    def __init__(self, models: Mapping[Cache, Run], max_batch: int, chunk: int, counts: Counter[str]) -> None:
        self.batchers = {cache: Batcher(run, chunk, counts) for cache, run in models.items()}
        self._flights: dict[Batcher, Flight] = {}  # Each model's last pass, if it was only queued. See `ahead`.
        self.free_width, self._chunk = max_batch, chunk
        # A plain dict is slow to find its first entry after many removals.
        self.queued: OrderedDict[Job[Any], None] = OrderedDict()
        self.running: OrderedDict[Owner, _Running] = OrderedDict()
        self._arrivals = itertools.count()
        self._families: Counter[Hashable] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self.running or self.queued)

    @property
    def jobs(self) -> list[Job[Any]]:
        return [*(running.job for running in self.running.values()), *self.queued]

    def submit(self, job: Job[Any]) -> None:
        job.owner.arrival = next(self._arrivals)
        self._families[job.owner.family] += 1
        self.queued[job] = None

    def interrupt(self, job: Job[Any], reason: str, error: Exception | None = None) -> None:
        """End `job` now, unless it has ended."""
        if job.owner in self.running or job in self.queued:
            self._retire(job, lambda: job.interrupted(reason, error), failed=error is not None)

    def step(self) -> None:
        """Admit what fits, and run one pass of each model that has work."""
        while self.queued and (job := next(iter(self.queued))).can_start(self.free_width):
            del self.queued[job]
            job.width = min(job.most_width, self.free_width)
            self.free_width -= job.width
            self.running[job.owner] = running = _Running(job, job.steps())
            self._resume(running, None)
        model, *drafts = self.batchers.values()
        # Drafts come a token at a time. Letting them all finish keeps the model's own batch whole.
        if not any(0 < self._run(draft) < self._chunk and draft.busy for draft in drafts):
            self._run(model)

    def _run(self, batcher: Batcher) -> int:
        """Run one pass if there is work for it, and return its number of tokens."""
        if batcher in self._flights:
            return self._run_behind(self._flights.pop(batcher), batcher)
        if not (batcher.busy and (batch := batcher.choose(oldest=next(iter(self.running))))):
            return 0
        if not (outputs := self._launch(batcher, work := Pass(), batch)):
            return 0
        self._follow_up(batcher, outputs, batcher.finish(batch, logit_row=0))
        return len(work.inputs.ids)

    def _run_behind(self, earlier: Flight, batcher: Batcher) -> int:
        """Queue a pass behind `earlier`, and only then serve the jobs that wait for that."""
        guesses = Guesses(earlier)
        batch = batcher.choose(oldest=next(iter(self.running)))
        work = guesses.start_pass()
        guessed = len(work.inputs.ids)
        outputs = self._launch(batcher, work, batch) if guessed or batch else None
        shares = batcher.finish(batch, logit_row=guessed) if outputs else {}
        self._deliver(earlier.outputs, earlier.shares)  # Waiting even without shares keeps the queue short.
        kept = guesses.settle(batcher, have_run=bool(outputs))
        if not outputs:
            return 0
        self._follow_up(batcher, outputs, kept | shares)
        return len(work.inputs.ids)

    def _launch(self, batcher: Batcher, work: Pass, batch: Batch) -> Rows | None:
        batcher.add_to(work, batch)
        try:
            return batcher.run(work)
        except Exception as error:
            self._fail(batch, error)
            return None

    def _follow_up(self, batcher: Batcher, outputs: Rows, shares: Shares) -> None:
        """Draw a pass's edited rows again, and serve its feeds, or only those that cannot wait if it is queued."""
        redraws = {
            row: redraw
            for feed in shares
            if feed.redraws
            for row, redraw in enumerate(feed.redraws, shares[feed][0].start)
        }
        try:
            if redraws:
                outputs.redraw(redraws)
        except Exception as error:
            self._fail([feed for feed in shares if feed.redraws], error)
        if not isinstance(outputs, QueuedRows):
            self._deliver(outputs, shares)
            return
        self._flights[batcher] = flight = Flight(outputs, shares)
        if urgent := flight.take_urgent():
            self._deliver(outputs, urgent)
        self._prune(batcher)

    def _deliver(self, outputs: Rows, shares: Shares) -> None:
        """Wait for a pass, and give these feeds their rows."""
        try:
            if isinstance(outputs, QueuedRows):
                outputs.wait()
        except Exception as error:
            self._fail(shares, error)
            return
        for feed, (logit_rows, state_rows) in shares.items():
            if feed.sequence.owner in self.running:  # Another of the job's feeds may have failed.
                running = self.running[feed.sequence.owner]
                running.rows[feed] = outputs.share(logit_rows, state_rows)
                running.waiting -= 1
                if not running.waiting:
                    self._resume(running, list(running.rows.values()))

    def _prune(self, batcher: Batcher) -> None:
        """Take the feeds of ended jobs out of a queued pass, and forget a pass that nothing waits for."""
        if flight := self._flights.get(batcher):
            flight.shares = {feed: own for feed, own in flight.shares.items() if feed.sequence.owner in self.running}
            if not (flight.shares or batcher.busy):
                del self._flights[batcher]

    def _fail(self, feeds: Iterable[Feed], error: Exception) -> None:
        for feed in list(feeds):
            if running := self.running.get(feed.sequence.owner):
                self.interrupt(running.job, "error", error)

    def _resume(self, running: _Running, rows: Any) -> None:
        try:
            feeds = running.steps.send(rows)
        except StopIteration as finished:
            result = finished.value
            self._retire(running.job, lambda: result)
        except Exception as error:
            self.interrupt(running.job, "error", error)
        except BaseException as error:  # This could be `sys.exit` in a callback, which must not end this thread.
            self.interrupt(running.job, "error", RuntimeError(f"a callback raised {error!r}"))
        else:
            running.rows, running.waiting = dict.fromkeys(feeds), len(feeds)
            for feed in feeds:
                self.batchers[feed.sequence.cache].add(feed)

    def _retire(self, job: Job[Any], result: Callable[[], Any], failed: bool = False) -> None:
        """Free all that the job holds, and only then let its caller go on."""
        self.queued.pop(job, None)
        owner = job.owner
        if running := self.running.pop(owner, None):
            running.steps.close()
            self.free_width += job.width
            for feed in running.rows:
                self.batchers[feed.sequence.cache].discard(feed)
            for sequence in list(owner.sequences):
                sequence.release(keep=not failed)
            for batcher in self.batchers.values():
                batcher.forget(owner)
                self._prune(batcher)
        self._families[owner.family] -= 1
        if not self._families[owner.family]:
            del self._families[owner.family]
            for cache in self.batchers:
                cache.forget_family(owner.family)
        job.end(result)
