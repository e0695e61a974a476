"""Masks and positions for padded batches. A padding mask is `[batch, length]` and True on real tokens."""

import torch
from torch import Tensor
from torch.nn import functional


def get_causal_mask_from_padding_mask(padding_mask: Tensor, target_seq_len: int | None = None) -> Tensor:
    """A boolean causal mask `[batch, length, target_seq_len]` that hides pads from every token but themselves.

    >>> get_causal_mask_from_padding_mask(torch.tensor([[False, True, True]]), 4).int().tolist()
    [[[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0]]]
    """
    length = padding_mask.shape[1]
    width = length if target_seq_len is None else target_seq_len
    if width < length:
        raise AssertionError(f"target_seq_len cannot be shorter than the padding mask: {width} < {length}")
    return functional.pad(last_rows_of_causal_mask(padding_mask, length), (0, width - length))


def get_position_ids_from_padding_mask(padding_mask: Tensor) -> Tensor:
    """Int32 positions `[batch, length]` that count real tokens from 0 and are 0 on pads."""
    real = padding_mask.bool()
    return (real.cumsum(-1) - 1).masked_fill(~real, 0).int()


def last_rows_of_causal_mask(padding_mask: Tensor, rows: int) -> Tensor:
    keys = torch.arange(padding_mask.shape[1], device=padding_mask.device)
    queries = keys[len(keys) - rows :, None]
    return (keys == queries) | ((keys < queries) & padding_mask[:, None].bool())
