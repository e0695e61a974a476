"""Packs the waiting feeds into one pass: every decoding row, and one chunk of prefill."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.engine.layout import CAUSAL
from lockstep.engine.runner.inputs import Pass
from lockstep.engine.scheduling.jobs import Feed
from lockstep.engine.slots import common_prefix

# Waiting a pass for another request's prefix pays only if that saves this many tokens.
_WORTH_WAITING = 16


@dataclass(slots=True, eq=False)
class Progress:
    """A feed on its way through the model."""

    feed: Feed
    group: object
    done: int | None = None  # How many of its tokens the slot holds; None until it has begun.

    @property
    def left(self) -> int:
        return len(self.feed.tokens) - (self.done or 0)


@dataclass(slots=True)
class Piece:
    progress: Progress
    count: int
    wanted: range
    inspected: range


def pack(waiting: Sequence[Progress], chunk: int, counts: Counter[str]) -> tuple[Pass, list[Piece]]:
    for progress in waiting:
        if progress.done is None:
            _begin(progress, waiting, counts)
    work, pieces = Pass(), []
    # Shortest first, so that a long prompt delays a short one by no more than a chunk.
    for progress in sorted(waiting, key=lambda progress: progress.left):
        if progress.done is not None and (chunk > 0 or progress.left == 1):
            pieces.append(piece := _append(work, progress, _cut(progress, chunk)))
            chunk -= piece.count if piece.count > 1 or progress.feed.prefill else 0
    return work, pieces


def _begin(progress: Progress, waiting: Sequence[Progress], counts: Counter[str]) -> None:
    feed, slot = progress.feed, progress.feed.slot
    if feed.start:
        del slot.tokens[feed.start :]
        progress.done = 0
        return
    reusable = feed.tokens[: len(feed.tokens) - max(feed.wanted, feed.inspected)]
    donor, held = slot.lane.longest_prefix(slot, reusable, feed.layout, progress.group)
    for other in waiting:
        if other.done is not None and other.feed.start == 0 and other.feed.layout == feed.layout:
            sibling = other.group is progress.group
            coming = common_prefix(other.feed.tokens, reusable) if sibling or slot.lane.share_prefixes else 0
            if coming >= max(feed.layout.context, held + (1 if sibling else _WORTH_WAITING)):
                return
    slot.lane.adopt(slot, donor, held, feed.layout, progress.group)
    progress.done = held
    counts["reused_tokens"] += held if feed.prefill else 0


def _cut(progress: Progress, chunk: int) -> int:
    """How many tokens to feed now. A bidirectional context and the tokens with outputs are never split."""
    feed, left = progress.feed, progress.left
    count = max(min(left, chunk), feed.layout.context - len(feed.slot.tokens), 1)
    return left if count > left - max(feed.wanted, feed.inspected) else count


def _append(work: Pass, progress: Progress, count: int) -> Piece:
    feed, done = progress.feed, progress.done or 0
    slot, layout = feed.slot, feed.layout
    stop = len(slot.tokens) + count
    indices = range(stop - count, stop)
    work.ids += feed.tokens[done : done + count]
    work.positions += indices if layout is CAUSAL else map(layout.position, indices)
    work.second_positions += [0] * count if layout is CAUSAL else map(layout.second_position, indices)
    for index in indices:
        work.places += slot.number, index, layout.end(index)

    wanted, inspected = (feed.wanted, feed.inspected) if count == progress.left else (0, 0)
    first_wanted, first_inspected, total = len(work.wanted), len(work.inspected), len(work.ids)
    work.wanted += range(total - wanted, total)
    work.inspected += range(total - inspected, total)
    temperature, top_p, min_p, top_k, seed = feed.sampling
    for position in range(stop - wanted + 1, stop + 1):  # The index that the sampled token will have.
        work.settings += temperature, top_p, min_p
        work.counters += top_k, seed, position
    work.continues &= feed.continues and count == wanted == 1 and stop < slot.lane.capacity
    return Piece(progress, count, range(first_wanted, len(work.wanted)), range(first_inspected, len(work.inspected)))
