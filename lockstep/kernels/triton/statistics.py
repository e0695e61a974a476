"""Pieces of kernels that normalise rows. Their sums have one order, whatever the tile."""

import triton
import triton.language as tl

from lockstep.kernels.triton.arithmetic import ordered_sum

_LANES = tl.constexpr(256)  # A row is summed in so many lanes, which are then added in pairs.


@triton.jit
def row_statistics(
    starts: tl.tensor, present: tl.tensor, COLUMNS: tl.constexpr, EPS: tl.constexpr, CENTERED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's mean, which is 0 unless `CENTERED`, and the inverse of its deviation from that.

    `starts` points to the rows. It is a column, as are `present` and the results.
    """
    mean = tl.full(starts.shape, 0, tl.float32)
    if CENTERED:
        mean = tl.div_rn(_sum(starts, present, mean, COLUMNS, False), COLUMNS * 1.0)
    return mean, tl.rsqrt(tl.fma(_sum(starts, present, mean, COLUMNS, True), 1 / COLUMNS, EPS))


@triton.jit
def _sum(
    starts: tl.tensor, present: tl.tensor, mean: tl.tensor, COLUMNS: tl.constexpr, SQUARES: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = starts.shape[0]
    totals = tl.full((ROWS, _LANES), 0, tl.float32)
    # Unrolling lets the loads wait together.
    for start in tl.range(0, COLUMNS, _LANES, loop_unroll_factor=max(1, 16 // ROWS)):
        columns = start + tl.arange(0, _LANES)[None, :]
        values = tl.load(starts + columns, present & (columns < COLUMNS), 0.0)
        if SQUARES:
            values = tl.where(columns < COLUMNS, values - mean, 0.0)
            totals = tl.fma(values, values, totals)
        else:
            totals += values
    return ordered_sum(totals)
