"""Turns float32 rows into the left side of a product: normalised, and then rounded as the matrix's format asks.

A dense matrix takes them in its own type. A quantised one takes int8 levels in its groups, each with a scale.

With few rows, every program of the product does this for itself, which saves a launch. With many rows that would cost
more than the product, so `stage` does it once beforehand. Both ways run the same pieces and give the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.formats.quantized import Scheme
from lockstep.kernels.ops.norm import Norm
from lockstep.kernels.triton.arithmetic import round_to, within
from lockstep.kernels.triton.ops import INTERPRETED, wrap_triton
from lockstep.kernels.triton.rotation import rotate
from lockstep.kernels.triton.statistics import row_statistics
from lockstep.support.sizes import divide_up

_ROUNDER = tl.constexpr(1.5 * 2**23)  # Floats near this one are whole numbers.
_STAGED_ROWS, _STAGED_COLUMNS = 64 if INTERPRETED else 1, 1024


@triton.jit
def open_rows(
    starts: tl.tensor, present: tl.tensor, weight: tl.tensor, bias: tl.tensor, COLUMNS: tl.constexpr, EPS: tl.constexpr
) -> tl.tuple:
    """What `read_rows` needs to read the rows at `starts`, a column of addresses. A norm's `weight` may be None."""
    mean, inverse = 0.0, 1.0
    if weight is not None:
        mean, inverse = row_statistics(starts, present, COLUMNS, EPS, bias is not None)
    return starts, present, mean, inverse


@triton.jit
def read_rows(
    source: tl.tuple, weight: tl.tensor, bias: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """`COUNT` columns from `start` on, normalised. Those past the end are zeros."""
    starts, present, mean, inverse = source
    columns = start + tl.arange(0, COUNT)[None, :]
    inside = within(columns, COLUMNS)
    values = tl.load(starts + columns, present & inside, 0.0)
    if bias is not None:
        values = (values - mean) * inverse
        values = tl.fma(values, tl.load(weight + columns, inside, 0.0), tl.load(bias + columns, inside, 0.0))
    elif weight is not None:
        values = values * inverse * tl.load(weight + columns, inside, 0.0)
    return values


@triton.jit
def round_to_groups(values: tl.tensor, GROUP: tl.constexpr, ROTATED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The int8 levels of a tile, with a row for each group. Then a column each of the groups' scales and their sums."""
    if ROTATED:
        values = rotate(values)
    values = values.reshape(values.numel // GROUP, GROUP)
    # As an integer NaN is the largest, and it must reach the logits to be reported. So must infinity, as NaN.
    largest = tl.max(tl.abs(values).to(tl.int32, bitcast=True), 1, keep_dims=True).to(tl.float32, bitcast=True)
    scales = tl.fma(largest, 0.0, tl.div_rn(largest, 127.0))
    rounded = tl.div_rn(values, tl.maximum(scales, 1e-30)) + _ROUNDER - _ROUNDER
    return rounded.to(tl.int8), scales, tl.sum(rounded, 1, keep_dims=True)


@triton.jit(do_not_specialize=["row_count"])
def _stage(
    x: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, staged: tl.tensor, scales: tl.tensor, sums: tl.tensor,
    row_count: tl.tensor, COLUMNS: tl.constexpr, EPS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    ROTATED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    present = rows < row_count
    source = open_rows(x + rows * COLUMNS, present, norm_weight, norm_bias, COLUMNS, EPS)
    for start in range(0, WIDTH, STEP):
        values = read_rows(source, norm_weight, norm_bias, start, STEP, COLUMNS)
        if scales is None:
            operand = round_to(values, staged.dtype.element_ty)
        else:
            levels, own_scales, own_sums = round_to_groups(values, GROUP, ROTATED)
            operand, groups = levels.reshape(ROWS, STEP), start // GROUP + tl.arange(0, STEP // GROUP)[None, :]
            at, inside = rows * (WIDTH // GROUP) + groups, present & (groups < WIDTH // GROUP)
            tl.store(scales + at, own_scales.reshape(ROWS, STEP // GROUP), inside)
            if sums is not None:
                tl.store(sums + at, own_sums.reshape(ROWS, STEP // GROUP), inside)
        columns = start + tl.arange(0, STEP)[None, :]
        tl.store(staged + rows * WIDTH + columns, operand, present & (columns < WIDTH))


def stage(
    x: Tensor, norm: Norm | None, form: Scheme | torch.dtype, needed: int = 1
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`x` as a matrix of this `form` takes it, with its groups' scales, and their sums if there are floors.

    Nothing is launched if `needed` is 0.
    """
    rows, columns, scales, sums = x.shape[0], int(x.shape[1]), None, None
    if isinstance(form, Scheme):
        width, group, rotated = form.padded(columns), form.group, form.rotated
        staged, scales = x.new_empty(rows, width, dtype=torch.int8), x.new_empty(rows, width // group)
        sums = torch.empty_like(scales) if form.scaling == "floors" else None
    elif form == x.dtype and norm is None:
        return x, None, None
    else:
        staged, width, group, rotated = torch.empty_like(x, dtype=form), columns, 0, False
    weight, bias, eps = norm or (None, None, 0.0)
    wrap_triton(_stage)[(needed * divide_up(rows, _STAGED_ROWS),)](
        x, weight, bias, staged, scales, sums, rows, COLUMNS=columns, EPS=float(eps), WIDTH=width, GROUP=group,
        ROTATED=rotated, ROWS=_STAGED_ROWS, STEP=_STAGED_COLUMNS,
    )  # fmt: skip
    return staged, scales, sums
