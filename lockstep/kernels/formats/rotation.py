"""A fixed rotation of every 64 columns: some change their sign, and then all are mixed by a Hadamard matrix.

Rotating both inputs and weights leaves their product as it was. But it spreads an outlier over its neighbours, so
that both sides look like normal noise, and lose less when they are rounded. The order of the additions is that of
csrc/rotation.h, which makes the bits the same.
"""

import torch
from torch import Tensor

ROTATION = 64
FLIPS = 0x243F6A8885A308D3  # Column i changes its sign if bit i is set. These are the first bits of pi's fraction.


def rotate(values: Tensor) -> Tensor:
    """For float32 `[rows, a multiple of 64]`."""
    return _mix(values.unflatten(1, (-1, ROTATION)) * _factors(values)).flatten(1)


def rotate_back(values: Tensor) -> Tensor:
    return (_mix(values.unflatten(1, (-1, ROTATION))) * _factors(values)).flatten(1)


def _factors(like: Tensor) -> Tensor:
    """The signs, over the square root of 64."""
    return 0.125 - 0.25 * (FLIPS >> torch.arange(ROTATION, device=like.device) & 1).to(like.dtype)


def _mix(blocks: Tensor) -> Tensor:
    """Sylvester's Hadamard transform. Each round pairs neighbours, and six rounds bring them back to their places."""
    for _ in range(6):
        even, odd = blocks[..., 0::2], blocks[..., 1::2]
        blocks = torch.cat([even + odd, even - odd], dim=-1)
    return blocks
