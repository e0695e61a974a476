"""Pieces of kernels that need another spelling under Triton's interpreter."""

import triton
import triton.language as tl

from lockstep.kernels.triton.ops import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, summed in float32."""
    if _INTERPRETED:  # NumPy has no bfloat16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


if INTERPRETED:

    def loop_bound(x: tl.tensor) -> int:
        """A scalar for `range`. Triton 3.6 would call `int` on an array of one element, which NumPy 2.4 refuses."""
        return x.handle.data.item()

else:

    @triton.jit
    def loop_bound(x: tl.tensor) -> tl.tensor:
        return x
