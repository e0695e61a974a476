"""torchtune's cache: every row of the batch has a fixed run of pages, and all rows advance together."""

from functools import partial

import torch
from torch import Tensor, nn

from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.library import declare, library
from lockstep.kernels.ops.attention import PAGE
from lockstep.models.decoder import Decoder
from lockstep.models.state import CacheSize, CacheTensors, Group, PagedState
from lockstep.support.memory import allocate_cache
from lockstep.support.sizes import divide_up


class ContiguousCache(nn.Module):
    """It is written at its cursor, whatever the positions are. Row i keeps recurrent state in snapshot i."""

    cursor: Tensor

    def __init__(self, decoder: Decoder, rows: int, capacity: int, dtype: torch.dtype) -> None:
        super().__init__()
        if rows < 1 or capacity < 1:
            raise ValueError(f"batch_size and decoder_max_seq_len must be positive, not {rows} and {capacity}")
        if dtype not in DENSE_FORMATS.values():
            raise TypeError(f"a cache's dtype must be float32, bfloat16 or float16, not {dtype}")
        self.rows, self.capacity, device = rows, capacity, decoder.device
        self.tensors = CacheTensors(decoder.states, _size(decoder, rows, capacity), dtype)
        allocate_cache(self.tensors, device)
        for state, (*_, tables) in zip(decoder.states, self.tensors.groups(), strict=True):
            if isinstance(state, PagedState):
                tables.copy_(_pages_in_order(tables))
        self.register_buffer("cursor", torch.zeros(1, dtype=torch.int64, device=device), persistent=False)

    def next_indices(self, length: int, covered: int | None, width: int | None) -> Tensor:
        """Where the next tokens go, if they fit the cache, a padding mask `covered` wide and a mask `width` wide."""
        if self.cursor.is_cpu:
            start = torch.ops.lockstep.checked_cursor(self.cursor, length, self.capacity, covered, width)
        else:  # Reading the cursor would make the host wait for the device.
            start = self.cursor
            torch._assert_async(start + length <= self.capacity, "the tokens do not fit the cache")
        return start + torch.arange(length, device=start.device)


def passing_cache(decoder: Decoder, rows: int, length: int, device: torch.device) -> list[Group]:
    """What a call uses in place of a cache, if none is set up."""
    size, groups = _size(decoder, rows, length), []
    for state, layers in decoder.states.items():
        group = state.tensors(layers, size, torch.float32, partial(torch.empty, device=device))
        groups.append((*group[:-1], _pages_in_order(group[-1])) if isinstance(state, PagedState) else group)
    return groups


def _size(decoder: Decoder, rows: int, capacity: int) -> CacheSize:
    width = divide_up(capacity, PAGE)
    return CacheSize(
        {state: rows * width for state in decoder.states if isinstance(state, PagedState)}, rows, rows, width
    )


def _pages_in_order(tables: Tensor) -> Tensor:
    return torch.arange(tables.numel(), dtype=tables.dtype, device=tables.device).view(tables.shape)


# This is an op, so that a compiled step raises the same errors as an eager one.
@declare("checked_cursor(Tensor cursor, SymInt length, SymInt capacity, SymInt? covered, SymInt? width) -> Tensor")
def _cursor_shape(cursor: Tensor, *_: object) -> Tensor:
    return torch.empty_like(cursor)


def _checked_cursor(cursor: Tensor, length: int, capacity: int, covered: int | None, width: int | None) -> Tensor:
    cached = int(cursor)
    if cached + length > capacity:
        raise ValueError(f"{cached} cached and {length} new tokens exceed the cache's capacity of {capacity}")
    if covered not in (None, cached + length):
        raise ValueError(f"padding_mask must cover the {cached} cached and {length} new tokens, not {covered}")
    if width is not None and width < cached + length:
        raise ValueError(f"mask must cover the {cached} cached and {length} new tokens, not {width}")
    return cursor.clone()


library.impl("checked_cursor", _checked_cursor, "CPU")
