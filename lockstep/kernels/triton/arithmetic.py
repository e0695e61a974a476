"""Pieces of kernels whose results do not depend on the tile, on a GPU or under Triton's interpreter.

Three rules keep a kernel that way. A sum of floats goes through `ordered_sum` or `add_product`, since the order of
`tl.sum` follows the tile's layout. A product that feeds a sum is written as `tl.fma`, so that the compiler has nothing
left to fuse in one variant and not in another. And a row's path through the arithmetic never depends on other rows.
"""

import numpy
import triton
import triton.language as tl

from lockstep.kernels.triton.ops import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
_DEPTH = 16  # A tensor core adds so many products to its total at once.


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16 and x.dtype != dtype:  # The interpreter's own cast truncates.
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def ordered_sum(x: tl.tensor) -> tl.tensor:
    """The sums of the rows of `x`, as a column. Neighbours are added in pairs, then those sums in pairs, and so on."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    # Both of a pair keep its sum. If the tile shrank, Triton would give its layout to whatever uses the result, and
    # every thread would then hold whole rows.
    for level in tl.static_range(_log2(COLUMNS)):
        pairs = x.reshape(ROWS, COLUMNS >> (level + 1), 2, 1 << level)
        x = tl.broadcast_to(tl.sum(pairs, 2, keep_dims=True), pairs.shape).reshape(ROWS, COLUMNS)
    return tl.max(x.to(tl.int32, bitcast=True), 1, keep_dims=True).to(tl.float32, bitcast=True)  # All are equal.


@triton.jit
def within(indices: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """`indices < LIMIT`, for a run that starts below that, at a multiple of its length. Often nothing is left to do."""
    LENGTH: tl.constexpr = indices.numel
    return tl.full(indices.shape, True, tl.int1) if tl.constexpr(LIMIT) % LENGTH == 0 else indices < LIMIT


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


if INTERPRETED:

    def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
        """As a tensor core does it. The interpreter's own product is NumPy's, whose order follows the shapes."""
        left, right = (each.to(tl.float32).handle.data.astype(numpy.float64) for each in (a, b))
        left, right = left.reshape(len(left), -1, _DEPTH).swapaxes(0, 1), right.reshape(-1, _DEPTH, right.shape[1])
        total = total + 0.0  # This makes a copy.
        for part in left @ right:
            total.handle.data[:] = total.handle.data + part
        return total

    def loop_bound(x: tl.tensor) -> int:
        """A scalar for `range`. Triton 3.6 would call `int` on an array of one element, which NumPy 2.4 refuses."""
        return x.handle.data.item()

else:

    @triton.jit
    def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
        """`total + a @ b`, summed in float32 from the first column of `a` to the last."""
        return tl.dot(a, b, total, input_precision="ieee")

    @triton.jit
    def loop_bound(x: tl.tensor) -> tl.tensor:
        return x
