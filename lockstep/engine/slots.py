"""Keeps track of what the cache's slots hold, so that a prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lockstep.engine.layout import CAUSAL, Layout
from lockstep.engine.runner.runner import Run
from lockstep.models.cache import KVCache


@dataclass(eq=False)
class Slot:
    lane: "Lane"
    number: int
    tokens: list[int] = field(default_factory=list)  # Those whose keys and values are in the cache.
    layout: Layout = CAUSAL
    group: object = None  # Requests of this group may always reuse the tokens; others only if `shared`.
    shared: bool = False

    def clear(self) -> None:
        self.tokens, self.shared, self.group = [], False, None


class Lane:
    """One model's cache and the step that runs on it. An engine has a second lane for a draft model."""

    def __init__(self, run: Run, cache: KVCache, capacity: int, share_prefixes: bool) -> None:
        self.run, self.cache, self.capacity, self.share_prefixes = run, cache, capacity, share_prefixes
        self.slots = [Slot(self, number) for number in range(cache.keys.shape[1])]

    def longest_prefix(self, slot: Slot, tokens: Sequence[int], layout: Layout, group: object) -> tuple[Slot, int]:
        """The slot that holds most of `tokens`, `slot` itself if none holds more, and how many."""
        held = {other: reusable(other, tokens, layout, group) for other in (slot, *self.slots)}
        donor = max(held, key=held.__getitem__)
        return donor, held[donor]

    def adopt(self, slot: Slot, donor: Slot, length: int, layout: Layout, group: object) -> None:
        """Make `slot` hold just the first `length` tokens of `donor`."""
        tokens = donor.tokens[:length]
        if (own := reusable(slot, tokens, layout, group)) < length:
            self.cache.copy(donor.number, slot.number, own, length)
        slot.tokens, slot.layout, slot.group, slot.shared = tokens, layout, group, self.share_prefixes


def reusable(slot: Slot, tokens: Sequence[int], layout: Layout, group: object) -> int:
    if not (slot.shared or slot.group is group) or slot.layout != layout:
        return 0
    length = common_prefix(slot.tokens, tokens)
    return length if length >= layout.context else 0  # Each token of a bidirectional context depends on all of it.


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Bisects, because comparing slices is far quicker than a loop in Python."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
