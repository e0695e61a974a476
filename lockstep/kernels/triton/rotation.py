"""The rotation of `formats.rotation` as pieces of kernels. They add in its order, and so they have its bits."""

import triton
import triton.language as tl

from lockstep.kernels.formats.rotation import FLIPS, ROTATION

_FLIPS, _ROTATION = tl.constexpr(FLIPS), tl.constexpr(ROTATION)


@triton.jit
def rotate(values: tl.tensor) -> tl.tensor:
    """Rotate each 64 consecutive values of a float32 tile."""
    return _mix(values.reshape(values.numel // _ROTATION, _ROTATION) * _factors()).reshape(values.shape)


@triton.jit
def rotate_back(values: tl.tensor) -> tl.tensor:
    return (_mix(values.reshape(values.numel // _ROTATION, _ROTATION)) * _factors()).reshape(values.shape)


@triton.jit
def _factors() -> tl.tensor:
    flips = tl.full((1, _ROTATION), _FLIPS, tl.int64) >> tl.arange(0, _ROTATION)[None, :]
    return tl.where(flips & 1 == 1, -0.125, 0.125)


@triton.jit
def _mix(blocks: tl.tensor) -> tl.tensor:
    """Each round pairs the values whose places differ in one bit. They stay where they are, so no layout changes."""
    COUNT: tl.constexpr = blocks.shape[0]
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    for level in tl.static_range(6):
        pairs = blocks.reshape(COUNT, _ROTATION >> (level + 1), 2, 1 << level)
        bits = pairs.to(tl.int32, bitcast=True)
        partners = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        blocks = tl.fma(pairs, signs, partners).reshape(COUNT, _ROTATION)
    return blocks
