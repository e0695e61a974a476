"""What attention takes from the tokens' positions: rope's cosines and sines, and the scales of queries."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops import attention as contract
from lockstep.kernels.triton.ops import INTERPRETED, operator, wrap_triton
from lockstep.support.sizes import divide_up

_NUMBERS = 4096 if INTERPRETED else 128  # A program computes so many.
# A quarter turn is the sum of these. The first has 24 bits, so that its product with a count of them is exact.
_QUARTER, _QUARTER_REST = tl.constexpr(1.570796251296997), tl.constexpr(7.549789954891882e-08)
_QUARTERS_PER_RADIAN = tl.constexpr(2 / math.pi)


@triton.jit
def _series(square: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Taylor's series up to the power `LAST`: that of cos x if it is even, and that of sin x over x if it is odd."""
    one = tl.full(square.shape, 1, tl.float64)
    total = one
    for power in tl.static_range(LAST, 1, -2):
        total = tl.fma(total, square * tl.full((), -1 / (power * (power - 1)), tl.float64), one)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _turn(
    positions: tl.tensor, frequencies: tl.tensor, rotation: tl.tensor, tokens: tl.tensor,
    HALF: tl.constexpr, SCALE: tl.constexpr, NUMBERS: tl.constexpr,
) -> None:  # fmt: skip
    """The angles are float32, as the reference's are. The rest is float64, which keeps large angles accurate."""
    numbers = tl.program_id(0).to(tl.int64) * NUMBERS + tl.arange(0, NUMBERS)
    token, pair = numbers // HALF, numbers % HALF
    position = tl.load(positions + token, token < tokens, 0).to(tl.float32)
    angle = (position * tl.load(frequencies + pair)).to(tl.float64)
    half = tl.full((), 0.5, tl.float64)
    quarters = tl.floor(tl.fma(angle, tl.full((), _QUARTERS_PER_RADIAN, tl.float64), half))
    angle = tl.fma(quarters, tl.full((), -_QUARTER, tl.float64), angle)
    angle = tl.fma(quarters, tl.full((), -_QUARTER_REST, tl.float64), angle)
    cos, sin = _series(angle * angle, 16).to(tl.float32), (angle * _series(angle * angle, 15)).to(tl.float32)
    quadrant = quarters.to(tl.int64)
    cos, sin = tl.where(quadrant & 1 == 1, -sin, cos), tl.where(quadrant & 1 == 1, cos, sin)
    factor = tl.where(quadrant & 2 == 2, -SCALE, SCALE)
    tl.store(rotation + token * (2 * HALF) + pair, cos * factor, token < tokens)
    tl.store(rotation + token * (2 * HALF) + HALF + pair, sin * factor, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _sharpen(
    positions: tl.tensor, scales: tl.tensor, tokens: tl.tensor,
    PERIOD: tl.constexpr, GROWTH: tl.constexpr, NUMBERS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * NUMBERS + tl.arange(0, NUMBERS)
    periods = tl.maximum(tl.load(positions + token, token < tokens, 0), 0) // PERIOD
    tl.store(scales + token, tl.fma(tl.log((1 + periods).to(tl.float32)), GROWTH, 1.0), token < tokens)


@operator("triton_rotation", contract.ROTATION_ARGUMENTS, contract.rotation_shape)
def rotation(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    tokens, half = positions.shape[0], int(frequencies.shape[0])
    result = frequencies.new_empty(tokens, 2 * half)
    wrap_triton(_turn)[(divide_up(tokens * half, _NUMBERS),)](
        positions.contiguous(), frequencies.contiguous(), result, tokens,
        HALF=half, SCALE=float(scale), NUMBERS=_NUMBERS,
    )  # fmt: skip
    return result


@operator("triton_query_scales", contract.QUERY_SCALES_ARGUMENTS, contract.query_scales_shape)
def query_scales(positions: Tensor, period: int, growth: float) -> Tensor:
    tokens = positions.shape[0]
    scales = positions.new_empty(tokens, dtype=torch.float32)
    wrap_triton(_sharpen)[(divide_up(tokens, _NUMBERS),)](
        positions.contiguous(), scales, tokens, PERIOD=int(period), GROWTH=float(growth), NUMBERS=_NUMBERS
    )
    return scales
