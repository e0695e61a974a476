"""Turns torchtune's `[batch, length]` calls into the flat run of tokens that the decoder takes."""

import torch
from torch import Tensor, nn

from lockstep.kernels.formats.matrix import DENSE_FORMATS
from lockstep.kernels.library import declare, library
from lockstep.models.cache import KVCache
from lockstep.models.config import DecoderConfig
from lockstep.models.inputs import Batch
from lockstep.torchtune.masks import get_position_ids_from_padding_mask, last_rows_of_causal_mask


class CursorCache(nn.Module):
    """A cache whose rows all advance together. It is written at its cursor, whatever the positions are."""

    keys: Tensor
    values: Tensor
    cursor: Tensor

    def __init__(
        self, config: DecoderConfig, rows: int, capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        if rows < 1 or capacity < 1:
            raise ValueError(f"batch_size and decoder_max_seq_len must be positive, not {rows} and {capacity}")
        if dtype not in DENSE_FORMATS.values():
            raise TypeError(f"a cache's dtype must be float32, bfloat16 or float16, not {dtype}")
        self.rows, self.capacity = rows, capacity
        keys, values = KVCache.allocate(config, rows, capacity, dtype, device)
        self.register_buffer("keys", keys, persistent=False)
        self.register_buffer("values", values, persistent=False)
        self.register_buffer("cursor", torch.zeros(1, dtype=torch.int64, device=device), persistent=False)

    def next_indices(self, length: int, covered: int | None, width: int | None) -> Tensor:
        """Where the next tokens go, if they fit the cache, a padding mask `covered` wide and a mask `width` wide."""
        if self.cursor.is_cpu:
            start = torch.ops.lockstep.checked_cursor(self.cursor, length, self.capacity, covered, width)
        else:  # Reading the cursor would make the host wait for the device.
            start = self.cursor
            torch._assert_async(start + length <= self.capacity, "the tokens do not fit the cache")
        return start + torch.arange(length, device=start.device)


def flatten_rectangle(
    config: DecoderConfig,
    caches: CursorCache | None,
    tokens: Tensor,
    mask: Tensor | None,
    input_pos: Tensor | None,
    padding_mask: Tensor | None,
    last_only: bool,
    inspect: bool,
) -> tuple[Batch, KVCache, Tensor | None]:
    """The arguments of the forward pass."""
    if tokens.ndim != 2 or tokens.numel() == 0 or tokens.is_floating_point():
        raise ValueError(f"tokens must be integers of shape [batch, length], not {tokens.dtype} {list(tokens.shape)}")
    (rows, length), device = tokens.shape, tokens.device
    covered = None if padding_mask is None else padding_mask.shape[-1]
    mask = None if mask is None else _flatten_mask(mask, rows, length)
    width = None if mask is None else mask.shape[1]
    if caches is None:
        shape = KVCache.shape(config, rows, length)
        cache = KVCache(*(torch.empty(shape, dtype=torch.float32, device=device) for _ in range(2)))
        indices = torch.arange(length, device=device)
    elif rows > caches.rows:
        raise ValueError(f"a batch of {rows} does not fit caches set up for {caches.rows}")
    else:
        cache, indices = KVCache(caches.keys, caches.values), caches.next_indices(length, covered, width)

    if padding_mask is not None:
        if mask is not None:
            raise ValueError("give mask or padding_mask, not both")
        if padding_mask.ndim != 2 or len(padding_mask) != rows or (caches is None and covered != length):
            raise ValueError(f"padding_mask {list(padding_mask.shape)} does not match tokens {list(tokens.shape)}")
        tokens = tokens.masked_fill(~padding_mask[:, -length:].bool(), 0)
        mask = last_rows_of_causal_mask(padding_mask, length).flatten(0, 1)
        if input_pos is None:
            input_pos = get_position_ids_from_padding_mask(padding_mask)[:, -length:]
    positions = _spread(indices if input_pos is None else input_pos, rows, length)
    # A mask decides alone what is visible, which lets it be bidirectional.
    ends = indices + 1 if mask is None else indices[-1:] + 1
    slots = torch.arange(rows, device=device)[:, None]
    places = torch.stack(torch.broadcast_tensors(slots, indices, ends), dim=2).flatten(0, 1)
    everything = torch.arange(rows * length, device=device)
    wanted = slots[:, 0] * length + (length - 1) if last_only else everything
    batch = Batch(
        tokens.flatten().long(), positions, torch.zeros_like(positions), places, wanted,
        everything if inspect else everything[:0],
    )  # fmt: skip
    return batch, cache, mask


def _spread(input_pos: Tensor, rows: int, length: int) -> Tensor:
    """One position per token. A flat tensor runs along the length, or along the batch if the length is 1."""
    grid = input_pos if input_pos.ndim == 2 else input_pos.reshape((-1, 1) if length == 1 else (1, -1))
    if input_pos.ndim > 2 or grid.shape[1] != length or grid.shape[0] not in (1, rows):
        raise ValueError(f"input_pos {list(input_pos.shape)} does not match tokens {[rows, length]}")
    return grid.expand(rows, length).flatten().long()


def _flatten_mask(mask: Tensor, rows: int, length: int) -> Tensor:
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, not {mask.dtype}")
    fits_batch = mask.ndim == 2 or (mask.ndim == 3 and len(mask) in (1, rows))
    if not fits_batch or mask.shape[-2] != length or mask.shape[-1] < length:
        raise ValueError(f"mask {list(mask.shape)} does not match tokens {[rows, length]}")
    return mask.expand(rows, length, -1).flatten(0, 1)


# An op, so that a compiled step raises the same errors as an eager one.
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
