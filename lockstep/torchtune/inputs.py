"""Turns torchtune's `[batch, length]` calls into the flat run of tokens that the decoder takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.kernels.ops.convolution import NONE, ZEROS
from lockstep.models.decoder import Decoder
from lockstep.models.inputs import StepInputs
from lockstep.models.state import Group, RecurrentState
from lockstep.torchtune.cache import ContiguousCache, passing_cache
from lockstep.torchtune.masks import get_position_ids_from_padding_mask, last_rows_of_causal_mask


def flatten_call(
    decoder: Decoder,
    caches: ContiguousCache | None,
    tokens: Tensor,
    mask: Tensor | None,
    input_pos: Tensor | None,
    padding_mask: Tensor | None,
    last_only: bool,
    hidden_states: bool,
) -> tuple[StepInputs[Tensor], Sequence[Group], Tensor | None]:
    """The arguments of the forward pass."""
    if tokens.ndim != 2 or tokens.numel() == 0 or tokens.is_floating_point():
        raise ValueError(f"tokens must be integers of shape [batch, length], not {tokens.dtype} {list(tokens.shape)}")
    (rows, length), device = tokens.shape, tokens.device
    covered = None if padding_mask is None else padding_mask.shape[-1]
    mask = None if mask is None else _flatten_mask(mask, rows, length)
    width = None if mask is None else mask.shape[1]
    if caches is None:
        cache: Sequence[Group] = passing_cache(decoder, rows, length, device)
        indices = torch.arange(length, device=device)
    elif rows > caches.rows:
        raise ValueError(f"a batch of {rows} does not fit caches set up for {caches.rows}")
    else:
        cache, indices = caches.tensors.groups(), caches.next_indices(length, covered, width)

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
    numbers, every_token = torch.arange(rows, device=device)[:, None], torch.arange(rows * length, device=device)
    if mask is not None and any(isinstance(state, RecurrentState) for state in decoder.states):
        own = mask.unflatten(0, (rows, length))
        real = own[:, -1, indices] if padding_mask is None else padding_mask[:, -length:].bool()
        handovers, order = _handovers_around_pads(numbers, indices, own, real)
    else:
        handovers, order = _handovers(numbers, indices), None
    inputs = StepInputs(
        ids=tokens.flatten().long(),
        positions=positions,
        second_positions=torch.zeros_like(positions),
        places=torch.stack(torch.broadcast_tensors(numbers, indices, ends), dim=2).flatten(0, 1),
        handovers=handovers,
        logit_rows=numbers[:, 0] * length + (length - 1) if last_only else every_token,
        state_rows=every_token if hidden_states else every_token[:0],
        settings=every_token[:0],  # The caller samples for itself.
        counters=every_token[:0],
        adapters=every_token[:0],  # This decoder is given no adapters.
        logit_adapters=every_token[:0],
        adapted=every_token[:0],
    )
    if mask is None or order is None:
        return inputs, cache, mask
    moved = {name: getattr(inputs, name)[order] for name in ("ids", "positions", "places")}
    new_rows = order.argsort()
    picked = {name: new_rows[getattr(inputs, name)] for name in ("logit_rows", "state_rows")}
    return inputs._replace(**moved, **picked), cache, mask[order]


def _handovers(rows: Tensor, indices: Tensor) -> Tensor:
    """Each row reads its own snapshot at its first token, and writes it at its last."""
    reads = torch.where(indices == indices[:1], rows, NONE).masked_fill(indices == 0, ZEROS)
    return torch.stack([reads, torch.where(indices == indices[-1:], rows, NONE)], dim=2).flatten(0, 1)


def _handovers_around_pads(rows: Tensor, indices: Tensor, mask: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Handovers for the tokens in a new order, and that order. `mask` is `[rows, length, keys]`.

    Each row's pads go first, so that recurrent state runs through its `real` tokens without a gap. A token that may
    not see the one before it starts from the row's snapshot if it sees a cached token, and otherwise afresh.
    """
    order = real.int().argsort(dim=1, stable=True)
    seen, cached = mask[rows, order], torch.arange(mask.shape[2], device=mask.device) < indices[:1]
    follows = seen.gather(2, indices[order.roll(1, dims=1), None])[..., 0] & (indices > indices[:1])
    reads = torch.where((seen & cached).any(dim=2), rows, ZEROS).masked_fill(follows, NONE)
    writes = torch.where((indices == indices[-1:]) & real.any(dim=1, keepdim=True), rows, NONE)
    return torch.stack([reads, writes], dim=2).flatten(0, 1), (rows * len(indices) + order).flatten()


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
