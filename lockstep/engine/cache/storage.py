"""One model's cache: its tensors, a pool for each kind of state, the page tables and the prefix index."""

from collections import Counter, OrderedDict
from collections.abc import Hashable

import torch

from lockstep.engine.cache.pool import Pool
from lockstep.engine.cache.prefixes import PrefixIndex
from lockstep.models.state import CacheTensors, PagedState

_ALWAYS_ALLOWED = 8 << 20  # A frugal cache may keep prefixes in this many bytes, however short its sequences are.
_SPARE_PAGES = 32  # So many of the longest sequence's pages count twice, which lets it outlast many short ones.


class Cache:
    """One model's pools and prefix index. Only the compute thread changes it, through `Sequence`.

    Unless it `shares_prefixes`, only the sequences of one call find each other's. A `frugal` cache keeps finished
    prefixes in about the memory that the `max_batch` longest sequences so far would take together.
    """

    def __init__(self, tensors: CacheTensors, capacity: int, shares_prefixes: bool, frugal: bool) -> None:
        self.tensors, self.capacity, self.shares_prefixes = tensors, capacity, shares_prefixes
        size, groups = tensors.size, dict(zip(tensors.states, tensors.groups(), strict=True))
        unit_bytes = {state: layers * state.unit_bytes(tensors.dtype) for state, layers in tensors.states.items()}
        self.pages = {state: Pool(count, unit_bytes[state]) for state, count in size.pages.items()}
        snapshot_bytes = sum(own for state, own in unit_bytes.items() if state not in self.pages)
        self.snapshots = Pool(size.snapshots, snapshot_bytes) if snapshot_bytes else None
        self.pools = [*self.pages.values(), *filter(None, [self.snapshots])]
        # This is the one pool of a model whose layers all have the same attention, without a window.
        self.plain_pool = self.pools[0] if [kind.window for kind in self.pages] == [0] and not self.snapshots else None
        self.index = PrefixIndex(self.pages, self.snapshots)
        self.is_on_gpu = any(tensor.is_cuda for tensor in tensors.buffers())
        self.version = 0  # It is part of every shared prefix's key, so a change hides what running sequences add.
        self._groups = {state: groups[state] for state in self.pages}
        self._tables: OrderedDict[Hashable, int] = OrderedDict()  # The one that was used longest ago comes first.
        self._free_tables = list(reversed(range(size.tables)))
        self._takers: Counter[tuple[Pool, int]] = Counter()  # How often a sequence has taken its page of each number.
        self._earned: Counter[Pool] = Counter()
        if frugal:
            for pool in self.pages.values():
                pool.allowance = _ALWAYS_ALLOWED // sum(pool.unit_bytes for pool in self.pages.values())
            if self.snapshots:  # A request leaves up to four, and the rest serve the places where requests part.
                self.snapshots.allowance = max(_ALWAYS_ALLOWED // snapshot_bytes, 4 * size.tables + 4)

    @property
    def total_bytes(self) -> int:
        return sum(pool.size * pool.unit_bytes for pool in self.pools)

    @property
    def held_bytes(self) -> int:
        return sum(len(pool.holders) * pool.unit_bytes for pool in self.pools)

    @property
    def idle_bytes(self) -> int:
        return sum(pool.idle * pool.unit_bytes for pool in self.pools)

    def forget_prefixes(self) -> None:
        self.index.clear()
        self.version += 1

    def forget_family(self, family: Hashable) -> None:
        """Forget the prefixes that only the sequences of one call could find."""
        if family is not None and not self.shares_prefixes:
            self.index.clear(family)

    def take_page(self, pool: Pool, number: int) -> int:
        """Take a sequence's page `number`. The first `max_batch` takers of each number add to the pool's allowance."""
        takers, most = self._takers[pool, number], self.tensors.size.tables
        if takers < most:
            added = min(2, most) if not takers and number < _SPARE_PAGES else 1
            self._takers[pool, number] += added
            self._earned[pool] += added
            pool.allowance = max(pool.allowance, self._earned[pool])
        return pool.take()

    def copy_page(self, kind: PagedState, source: int, target: int) -> None:
        keys, values, _ = self._groups[kind]
        keys[:, :, target], values[:, :, target] = keys[:, :, source], values[:, :, source]

    def table_of(self, sequence: Hashable) -> tuple[int, bool]:
        """The row of the page tables that a sequence has in the next pass, and whether it had the row before.

        There are as many rows as a pass has sequences, so a row is never taken from another sequence of that pass.
        """
        if sequence in self._tables:
            self._tables.move_to_end(sequence)
            return self._tables[sequence], True
        self._tables[sequence] = self._free_tables.pop() if self._free_tables else self._tables.popitem(last=False)[1]
        return self._tables[sequence], False

    def free_table(self, sequence: Hashable) -> None:
        if sequence in self._tables:
            self._free_tables.append(self._tables.pop(sequence))

    def write_table(self, table: int, pages: list[list[int]], start: int) -> None:
        """Enter a sequence's pages from number `start` on."""
        for (*_, tables), own in zip(self._groups.values(), pages, strict=True):
            new = torch.tensor(own[start:], dtype=tables.dtype, device="cpu")
            tables[table, start : len(own)].copy_(new.pin_memory() if self.is_on_gpu else new, non_blocking=True)
