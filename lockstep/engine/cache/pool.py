"""A fixed number of equal units of memory: the pages of one kind of attention, or snapshots of recurrent state."""

from collections import OrderedDict
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import islice

_RUN = 16  # A large pool takes back so many idle units at once, which then tend to be neighbours.


class Pool:
    """A unit is *held* by any number of sequences, and may be *listed* in the prefix index. So it is in one of three
    states: held; idle, which is listed but not held; or free. Idle units are taken back oldest first.

    On a CPU, a unit takes memory only once it has been used. So free units are used again before fresh ones, and
    so are idle ones once `allowance` units have been used. The lowest free unit goes first, since attention reads
    pages that follow each other in memory a tenth faster than others.
    """

    def __init__(self, size: int, unit_bytes: int) -> None:
        self.size = self.allowance = size
        self.unit_bytes = unit_bytes
        self.holders: dict[int, int] = {}  # How many sequences hold each unit that is held.
        self.filled: dict[int, int] = {}  # How many of a page's tokens have been written, by any of its holders.
        self._listed: dict[int, Callable[[], None]] = {}  # For each unit, what takes it out of the index.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        self._used = 0

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def is_shared(self, unit: int) -> bool:
        return self.holders[unit] > 1 or unit in self._listed

    def take(self) -> int:
        """Take a unit for one holder. One must be available."""
        assert self.available
        if not self._free and self._used >= (limit := min(self.allowance, self.size)):
            for unit in list(islice(self._idle, min(_RUN, 1 + limit // 64))):
                self.unlist(unit)
        if not self._free:
            self._free.append(self._used)
            self._used += 1
        unit = heappop(self._free)
        self.holders[unit] = 1
        return unit

    def hold(self, unit: int) -> None:
        """Add a holder to a unit that is held or idle."""
        self.holders[unit] = self.holders.get(unit, 0) + 1
        self._idle.pop(unit, None)

    def drop(self, unit: int) -> None:
        if others := self.holders.pop(unit) - 1:
            self.holders[unit] = others
        elif unit in self._listed:
            self._idle[unit] = None
        else:
            heappush(self._free, unit)

    def enlist(self, unit: int, forget: Callable[[], None]) -> None:
        """Keep a held unit after its holders have gone. `forget` is called when it is no longer kept."""
        assert unit in self.holders and unit not in self._listed
        self._listed[unit] = forget

    def unlist(self, unit: int, tell: bool = True) -> None:
        """Stop keeping a unit, if it is listed. The index is told, unless it is the one that asks."""
        if forget := self._listed.pop(unit, None):
            if tell:
                forget()
            if unit not in self.holders:
                del self._idle[unit]
                heappush(self._free, unit)
