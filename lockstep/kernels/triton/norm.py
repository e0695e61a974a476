"""The norms that stand alone, with their residual and factor, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.ops import norm as contract
from lockstep.kernels.triton.ops import operator, power_of_two, wrap_triton
from lockstep.kernels.triton.statistics import row_statistics
from lockstep.kernels.triton.tiles import tiles
from lockstep.support.sizes import divide_up

_MOST_WARPS = 16
_LEAST_LANES = 256  # `row_statistics` takes so many for a row, however short it is.


@triton.jit(do_not_specialize=["row_count"])
def _normalize(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, factor: tl.tensor, y: tl.tensor,
    row_count: tl.tensor, COLUMNS: tl.constexpr, SIZE: tl.constexpr, START: tl.constexpr, GROUPS: tl.constexpr,
    BEFORE: tl.constexpr, PIECES: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `x` is cut into `PIECES` of the norm's size, of which `BEFORE` precede the groups. A tile has pieces."""
    pieces, lanes = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    row, group = pieces // PIECES, pieces % PIECES - BEFORE
    first, is_group = START + group * SIZE, (row < row_count) & (group >= 0) & (group < GROUPS)
    columns = first + lanes
    present = (row < row_count) & (lanes < SIZE) & (columns >= 0) & (columns < COLUMNS)
    values = tl.load(x + row * COLUMNS + columns, present, 0.0)
    gains = tl.load(weight + lanes, lanes < SIZE, 0.0)
    offsets = 0.0 if bias is None else tl.load(bias + lanes, lanes < SIZE, 0.0)
    mean, inverse = row_statistics(x + row * COLUMNS + first, is_group, SIZE, EPS, bias is not None)
    values = tl.where(is_group, tl.fma((values - mean) * inverse, gains, offsets), values)
    if residual is not None:
        values += tl.load(residual + row * COLUMNS + columns, present, 0.0)
    if factor is not None:
        values *= tl.load(factor)
    tl.store(y + row * COLUMNS + columns, values, present)


@operator("triton_norm", contract.ARGUMENTS, contract.empty_output)
def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None, factor: Tensor | None,
    start: int, groups: int,
) -> Tensor:  # fmt: skip
    """See `kernels.ops.norm.normalize`."""
    rows, columns, size, start = x.shape[0], int(x.shape[1]), int(weight.shape[0]), int(start)
    before, lanes, y = divide_up(start, size), power_of_two(size), contract.empty_output(x)
    pieces = before + divide_up(columns - start, size)
    inputs = [None if each is None else each.contiguous() for each in (x, weight, bias, residual, factor)]
    for tile, chosen in tiles("norm", rows):
        at_once = max(1, tile["VALUES"] // max(lanes, _LEAST_LANES))
        warps = min(_MOST_WARPS, tile["num_warps"] * max(1, lanes // tile["VALUES"]))  # A wide norm overfills the tile.
        wrap_triton(_normalize)[(chosen * divide_up(rows * pieces, at_once),)](
            *inputs, y, rows, COLUMNS=columns, SIZE=size, START=start, GROUPS=int(groups), BEFORE=before,
            PIECES=pieces, EPS=eps, ROWS=at_once, LANES=lanes, num_warps=warps,
        )  # fmt: skip
    return y
