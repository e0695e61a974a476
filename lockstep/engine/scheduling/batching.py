"""Chooses what one model's next pass computes: every decoding feed, and one chunk of prefill.

Prefill goes shortest first and oldest first by turns. So a long prompt delays a short one by about a chunk, and
any number of later prompts can only halve an earlier one's pace.

If the pool is full, a feed takes the state of the newest jobs away. Their feeds then turn into prefill, and wait
until there is room for all their tokens. The oldest job can take everything, so it always goes on.
"""

import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter

from lockstep.engine.cache.prefixes import common_prefix
from lockstep.engine.cache.sequence import Owner, Sequence
from lockstep.engine.runner.passes import Pass, Run
from lockstep.engine.scheduling.jobs import Feed

# Waiting a pass for another request's prefix pays only if that saves this many tokens.
_WORTH_WAITING = 16

Batch = dict[Feed, int]  # The feeds of a pass, each with the number of its tokens that the pass computes.
Shares = dict[Feed, tuple[slice, slice]]  # The feeds that a pass completes, each with its logit rows and state rows.
_arrival = attrgetter("owner.arrival")


class _Queue:
    """Feeds in the order of the `key` that each had when it was added. No cost here grows with their number."""

    def __init__(self, key: Callable[[Feed], int]) -> None:
        self._key, self._order = key, itertools.count()
        self._entries: dict[Feed, tuple[int, int, Feed]] = {}
        self._sorted: list[tuple[int, int, Feed]] = []

    def __len__(self) -> int:
        return len(self._sorted)

    def __iter__(self) -> Iterator[Feed]:
        return (feed for _, _, feed in self._sorted)

    def add(self, feed: Feed) -> None:
        self._entries[feed] = entry = self._key(feed), next(self._order), feed
        insort(self._sorted, entry)

    def discard(self, feed: Feed) -> None:
        if entry := self._entries.pop(feed, None):
            del self._sorted[bisect_left(self._sorted, entry[:2])]


class Batcher:
    """Holds the feeds that wait for one model. A pass goes through `choose`, `add_to`, `run` and `finish`."""

    def __init__(self, run: Run, chunk: int, counts: Counter[str]) -> None:
        self.run, self._chunk, self._counts = run, chunk, counts
        self._decoding: dict[Feed, None] = {}
        self._by_age = _Queue(lambda feed: feed.sequence.owner.arrival)
        self._by_length = _Queue(attrgetter("left"))
        self._oldest_first = False
        self._holders: dict[Owner, None] = {}  # The jobs that may have state in this model's cache.

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self._by_age)

    @property
    def decoding(self) -> list[Feed]:
        return list(self._decoding)

    def add(self, feed: Feed) -> None:
        feed.sequence.rewind(len(feed.sequence) - feed.rows)
        if _decodes(feed):
            self._decoding[feed] = None
        else:
            self._by_age.add(feed)
            self._by_length.add(feed)

    def discard(self, feed: Feed) -> None:
        if self._decoding.pop(feed, True):
            self._by_age.discard(feed)
            self._by_length.discard(feed)

    def forget(self, owner: Owner) -> None:
        self._holders.pop(owner, None)

    def choose(self, oldest: Owner) -> Batch:
        """Reserve the memory for a pass. `oldest` is the oldest running job."""
        batch: Batch = {}
        for feed in sorted(self._decoding, key=lambda feed: feed.sequence.owner.arrival):
            if not _decodes(feed):  # It has lost its state.
                self.discard(feed)
                self.add(feed)
            elif self._reserve(feed, feed.left, batch, oldest):
                batch[feed] = feed.left
        if self._by_age:
            self._choose_prefill(batch, oldest)
        return batch

    def add_to(self, work: Pass, batch: Batch) -> None:
        for feed, count in batch.items():
            sequence, start = feed.sequence, feed.sequence.computed
            handovers, ids = sequence.place(count), sequence.tokens[start : start + count]
            work.add_tokens(ids, sequence.table(), start, handovers, sequence.layout, sequence.adapter.slot)
            if count == feed.left:
                work.add_rows(feed.logit_rows, feed.state_rows, feed.sampling, start + count)

    def finish(self, batch: Batch, logit_row: int) -> Shares:
        """Take note of a pass that has run or is queued. The logit rows of `batch` start at `logit_row`."""
        done, state_row = Shares(), 0
        for feed, count in batch.items():
            feed.sequence.advance(count, publish=feed not in self._decoding)
            if feed.given:
                self._counts["prefill_tokens"] += count
            if not feed.left:
                self.discard(feed)
                logit_rows = slice(logit_row, logit_row := logit_row + feed.logit_rows)
                done[feed] = logit_rows, slice(state_row, state_row := state_row + feed.state_rows)
        return done

    def _choose_prefill(self, batch: Batch, oldest: Owner) -> None:
        by_age, room = self._oldest_first, self._chunk
        self._oldest_first, chosen = not by_age, Batch()
        for feed in self._by_age if by_age else self._by_length:
            reusable = len(feed.sequence) - feed.rows
            if reused := feed.sequence.reuse(reusable):
                owner = feed.sequence.owner
                self._holders[owner] = None
                self._counts["reused_tokens"] += reused * feed.given
                # A prompt that was preempted may find the same tokens a second time.
                owner.reused = min(owner.reused + reused * feed.given, reusable)
            if any(_will_supply(other.sequence, count, feed.sequence, reusable) for other, count in chosen.items()):
                continue
            count = _cut(feed, room)
            if not self._reserve(feed, count, batch, oldest if by_age else None):
                self._oldest_first = True  # Later feeds must not take the memory that an earlier one waits for.
                return
            batch[feed] = chosen[feed] = count
            if (room := room - count) <= 0:
                return

    def _reserve(self, feed: Feed, count: int, batch: Batch, oldest: Owner | None) -> bool:
        """Preempt other sequences as far as need be, unless `oldest` is None. They lose their place in `batch`."""
        sequence, owner = feed.sequence, feed.sequence.owner
        while not sequence.reserve(count):
            if oldest is None:
                return False
            # Only the oldest job may give up sequences of its own, and only one at a time can gain from that.
            is_first = owner is oldest and not batch
            victims = [
                other
                for holder in self._holders
                if holder.arrival > owner.arrival or (is_first and holder is owner)
                for other in holder.sequences
                if other.cache is sequence.cache and other.holds_state and other is not sequence
            ]
            if not victims:
                assert not is_first, "a sequence does not fit the empty cache"
                return False
            victim = max(reversed(victims), key=_arrival)
            victim.evict()
            for lost in [other for other in batch if other.sequence is victim]:
                del batch[lost]
            self._counts["preempted"] += 1
        self._holders[owner] = None
        return True


def _decodes(feed: Feed) -> bool:
    """Whether a feed only adds a few tokens of the model's own: a sampled one, a draft or what a draft model missed."""
    return feed.sequence.computed > 0 and not feed.given and feed.left <= feed.rows + 1


def _cut(feed: Feed, room: int) -> int:
    """How many tokens to compute now. A bidirectional context and the tokens with outputs are never split."""
    count = max(min(feed.left, room), feed.sequence.layout.context - feed.sequence.computed)
    return feed.left if count > feed.left - feed.rows else count


def _will_supply(first: Sequence, count: int, second: Sequence, most: int) -> bool:
    """Whether `second` had better wait until `first` has computed `count` more tokens, and then take them over."""
    related = first.owner.family is not None and first.owner.family is second.owner.family
    least = max(second.computed + (1 if related else _WORTH_WAITING), second.layout.context)
    most = min(most, first.computed + count)
    if (
        first.key is None
        or first.key != second.key
        or most < least
        or first.tokens[least - 1] != second.tokens[least - 1]
    ):
        return False
    shared = common_prefix(first.tokens[:most], second.tokens)
    if shared >= least:
        first.want_snapshot(shared)
    return shared >= least
