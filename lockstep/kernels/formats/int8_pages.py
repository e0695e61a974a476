"""The pages of an int8 cache, in which each token's key and value are rounded by themselves, head by head.

A page is int8 `[tokens, width + SCALE_BYTES]`, but only its size follows that shape. Its bytes are the levels
`[tokens, width]`, and then a float32 scale for each token. Keys are stored rotated, and meet rotated queries.
"""

import torch
from torch import Tensor

from lockstep.kernels.formats.rotation import ROTATION, rotate

SCALE_BYTES = 4
MOST_LEVEL = 127


def spread_outliers(x: Tensor) -> Tensor:
    """Rotate each whole 64 channels of keys or queries `[..., size]`. Any others stay as they are."""
    whole = x.shape[-1] // ROTATION * ROTATION
    if not whole:
        return x
    return torch.cat([rotate(x[..., :whole].flatten(0, -2)).unflatten(0, x.shape[:-1]), x[..., whole:]], dim=-1)


def round_to_levels(x: Tensor) -> tuple[Tensor, Tensor]:
    """The levels of `x` `[..., size]`, and their scales `[...]`. A scale is NaN unless its row is finite."""
    scales = x.abs().amax(-1) / MOST_LEVEL
    levels = (x * scales.clamp(min=1e-30).reciprocal()[..., None]).round().nan_to_num(0).to(torch.int8)
    return levels, scales.masked_fill(scales.isinf(), torch.nan)


def levels_and_scales(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of `pages`: int8 `[..., tokens, width]` and float32 `[..., tokens]`."""
    tokens, width = pages.shape[-2], pages.shape[-1] - SCALE_BYTES
    levels, scales = pages.flatten(-2).split([tokens * width, tokens * SCALE_BYTES], dim=-1)
    return levels.unflatten(-1, (tokens, width)), scales.view(torch.float32)
