"""What layers remember of a sequence, and the tensors that hold it.

Each mixer declares a kind of state. Layers that declare equal kinds share one group of tensors, whose first
dimension runs over those layers. Which part of a group belongs to which sequence is up to the caller.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.kernels.ops.attention import PAGE, page_shape

Group = tuple[Tensor, ...]


@dataclass(frozen=True)
class PagedState:
    """A key and a value for every token, or with a `window` only for the latest. Its unit is a page."""

    kv_heads: int
    head_dim: int
    window: int = 0

    def unit_bytes(self, dtype: torch.dtype) -> int:
        """The size of one page of one layer."""
        return 2 * self.kv_heads * torch.Size(page_shape(self.head_dim, dtype)).numel() * dtype.itemsize

    def tensors(self, layers: int, size: "CacheSize", dtype: torch.dtype, new: Callable[..., Tensor]) -> Group:
        """The keys, the values and the page tables."""
        shape = layers, self.kv_heads, size.pages[self], *page_shape(self.head_dim, dtype)
        return new(shape, dtype=dtype), new(shape, dtype=dtype), new((size.tables, size.table_width), dtype=torch.int32)

    def first_page(self, index: int) -> int:
        """The number of the first page that the token at `index` sees."""
        return max(0, index + 1 - self.window) // PAGE if self.window else 0


@dataclass(frozen=True)
class RecurrentState:
    """A float32 tensor of a fixed shape, which every token changes beyond undoing. Its unit is a snapshot."""

    shape: tuple[int, ...]

    def unit_bytes(self, dtype: torch.dtype) -> int:
        """The size of one snapshot of one layer."""
        return torch.Size(self.shape).numel() * torch.float32.itemsize

    def tensors(self, layers: int, size: "CacheSize", dtype: torch.dtype, new: Callable[..., Tensor]) -> Group:
        return (new((layers, size.snapshots, *self.shape), dtype=torch.float32),)


State = PagedState | RecurrentState


class CacheSize(NamedTuple):
    pages: Mapping[PagedState, int]
    snapshots: int
    tables: int  # This is the most sequences that one step can hold.
    table_width: int  # This is the most pages that one sequence can have.


class CacheTensors(nn.Module):
    """A group of tensors for each of `states`, which counts the layers of each kind. They start without memory."""

    def __init__(self, states: Mapping[State, int], size: CacheSize, dtype: torch.dtype) -> None:
        super().__init__()
        self.states, self.size, self.dtype = states, size, dtype
        self._names: list[list[str]] = []
        for group, (state, layers) in enumerate(states.items()):
            tensors = state.tensors(layers, size, dtype, partial(torch.empty, device="meta"))
            self._names.append([f"group{group}_{number}" for number in range(len(tensors))])
            for name, tensor in zip(self._names[-1], tensors, strict=True):
                self.register_buffer(name, tensor, persistent=False)

    def groups(self) -> Sequence[Group]:
        return [tuple(getattr(self, name) for name in names) for names in self._names]


def overflow_advice(cache_dtype: torch.dtype | None) -> str:
    """What an error about logits that are not finite should add. An fp16 cache is a cause that callers can change."""
    advice = "; keys or values may be too large for the fp16 cache, so try a cache_dtype of bf16 or fp32"
    return advice if cache_dtype == torch.float16 else ""
