"""Decides how large the caches of a model and of its draft model are."""

import warnings
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lockstep.kernels.ops.attention import PAGE
from lockstep.models.state import CacheSize, PagedState, State
from lockstep.support.errors import OutOfMemoryError
from lockstep.support.sizes import divide_up, gigabytes

# Unless `max_seq_len` is given, the cache has room for a full batch of sequences of this length, or for one of the
# model's full length. It is also the length of whatever has no other: a perplexity's window, or a chat's reply.
DEFAULT_SEQ_LEN = 2048
MOST_ROWS = 64  # A feed asks for the outputs of no more tokens than this.
MOST_TENTATIVE = 15  # A sequence ends in no more tentative tokens than this.


class Needs(NamedTuple):
    """What one model asks of a cache."""

    states: Mapping[State, int]
    dtype: torch.dtype
    max_positions: int

    def bytes_of(self, size: CacheSize) -> int:
        return sum(
            (size.pages[state] if isinstance(state, PagedState) else size.snapshots)
            * layers
            * state.unit_bytes(self.dtype)
            for state, layers in self.states.items()
        )


class Plan(NamedTuple):
    sizes: list[CacheSize]  # There is one for each model.
    capacities: list[int]  # The longest sequence that each model's cache holds. A draft model's may be the shorter.
    max_seq_len: int
    is_limited_by_memory: bool  # True if a larger cache would take longer sequences.


@dataclass(frozen=True)
class Planner:
    """The first of `models` is the one that users see."""

    models: Sequence[Needs]
    max_batch: int
    chunk: int
    speculates: bool

    def plan(self, max_seq_len: int | None, asked_bytes: int | None, free_bytes: int, is_lazy: bool) -> Plan:
        """`is_lazy` says that a page takes memory only once it is written, as on a CPU."""
        limit = max_seq_len or self.models[0].max_positions
        usable = int(free_bytes * (0.9 if is_lazy else 0.8))  # Activations and compiled code need the rest.
        budget = min(asked_bytes or usable, usable)
        batch = self.max_batch * divide_up(max_seq_len or min(limit, DEFAULT_SEQ_LEN), PAGE)
        pages = self._most_pages(budget, budget)
        if not asked_bytes:
            # Room for one long sequence is only a courtesy, and must leave a GPU to its other users.
            spare = pages if is_lazy else self._most_pages(free_bytes // 2, budget)
            pages = min(pages, max(batch, min(spare, divide_up(limit, PAGE))))
        if not pages:
            least = f"the smallest KV cache takes {self._bytes(1, 0)} bytes"
            if asked_bytes == budget:
                raise ValueError(f"kv_cache_memory_bytes is {asked_bytes}, but {least}")
            raise OutOfMemoryError(f"{least}, but only {usable} can be spared")

        length = min(limit, self._longest(self.models[0], pages, free_bytes))
        if (asked := asked_bytes or self._bytes(batch, budget)) > usable:
            warnings.warn(
                f"A KV cache of {gigabytes(asked)} does not fit in the {gigabytes(free_bytes)} of free memory, so it "
                f"has {gigabytes(self._bytes(pages, budget))}, and max_seq_len is {length}",
                stacklevel=4,
            )
        elif max_seq_len and length < max_seq_len:
            warnings.warn(f"max_seq_len is {length}, since kv_cache_memory_bytes holds no more tokens", stacklevel=4)
        sizes = [self._size(model, pages, budget, length) for model in self.models]
        capacities = [
            min(length, model.max_positions, self._longest(model, pages, free_bytes)) for model in self.models
        ]
        return Plan(sizes, capacities, length, length < limit)

    def _longest(self, model: Needs, pages: int, free_bytes: int) -> int:
        """The most tokens that one sequence can have in pools of this many pages."""
        kinds = [state for state in model.states if isinstance(state, PagedState)]
        holds_any_length = all(kind.window and pages >= self._reach(kind) for kind in kinds)
        listable = free_bytes // 20 // (4 * self.max_batch * max(1, len(kinds)))  # The page tables need memory too.
        return PAGE * max(1, listable if holds_any_length else min(listable, pages))

    def _most_pages(self, room: int, budget: int) -> int:
        if not any(isinstance(state, PagedState) for model in self.models for state in model.states):
            return int(self._bytes(1, budget) <= room)
        return bisect_right(range(1, max(room, 1)), room, key=lambda pages: self._bytes(pages, budget))

    def _bytes(self, pages: int, budget: int) -> int:
        return sum(model.bytes_of(self._size(model, pages, budget)) for model in self.models)

    def _size(self, model: Needs, pages: int, budget: int, length: int = 0) -> CacheSize:
        """Sliding layers get room for one batch to run and one to be reused, and snapshots up to `budget / 4`."""
        kinds = [state for state in model.states if isinstance(state, PagedState)]
        counts = dict.fromkeys(kinds, pages)
        if not all(kind.window for kind in kinds):
            counts |= {kind: min(pages, 2 * self.max_batch * self._reach(kind)) for kind in kinds if kind.window}
        snapshot_bytes = model.bytes_of(CacheSize(dict.fromkeys(kinds, 0), 1, 0, 0))
        # A running sequence has two, and one for each tentative token. The others serve the prefix index.
        wanted = self.max_batch * (4 + MOST_TENTATIVE * self.speculates) + 32
        snapshots = snapshot_bytes and max(2, min(wanted, budget // (4 * len(self.models) * snapshot_bytes)))
        return CacheSize(counts, snapshots, self.max_batch, divide_up(min(length, model.max_positions), PAGE))

    def _reach(self, kind: PagedState) -> int:
        """The most pages that one sequence ever holds of a sliding layer."""
        return divide_up(kind.window + MOST_TENTATIVE + self.chunk + MOST_ROWS, PAGE) + 2
