"""The product of activations with a quantised matrix of any format, on integer tensor cores.

The activations are rounded to int8 in the format's groups. A group's sum is then an exact integer, which its two
scales turn into float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.formats.quantized import SCHEMES, Scheme
from lockstep.kernels.triton.decoding import constants_of, load_factors, load_levels
from lockstep.kernels.triton.ops import INTERPRETED, Tile, operator, tiles_by_rows, wrap_triton
from lockstep.kernels.triton.rotation import rotate
from lockstep.support.sizes import divide_up

_ROUNDER = tl.constexpr(1.5 * 2**23)  # Floats near this one are whole numbers.
_ROUNDED_AT_ONCE = 32_768 if INTERPRETED else 512
_FEW_ROWS = 16


@triton.jit(do_not_specialize=["rows"])
def _round(
    x: tl.tensor, levels: tl.tensor, scales: tl.tensor, sums: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, ROTATED: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Round `AT_ONCE` groups of activations to int8. A format with floors also needs their `sums` once rounded."""
    groups = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    row, lanes = groups // GROUPS, tl.arange(0, GROUP)[None, :]
    columns = groups % GROUPS * GROUP + lanes
    values = tl.load(x + row * COLUMNS + columns, (row < rows) & (columns < COLUMNS), 0.0)
    if ROTATED:
        values = rotate(values)
    scale = tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), 127.0)
    rounded = tl.div_rn(values, tl.maximum(scale, 1e-30)) + _ROUNDER - _ROUNDER
    tl.store(levels + groups * GROUP + lanes, rounded.to(tl.int8), row < rows)
    # A maximum passes over NaN and int8 cannot hold it, but it must reach the logits to be reported.
    tl.store(scales + groups, scale + tl.sum(values * 0, 1, keep_dims=True), row < rows)
    if sums is not None:
        tl.store(sums + groups, tl.sum(rounded, 1, keep_dims=True) * scale, row < rows)


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x_levels: tl.tensor, x_scales: tl.tensor, x_sums: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor,
    y: tl.tensor, row_count: tl.tensor, OUTPUT_COUNT: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr, HIGH_TABLE: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, FLOORS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Take `AT_ONCE` groups at a time through one plain product, in which each has `ROWS` columns of its own.

    A column holds one row's levels for its group and zeros for the other groups, which keeps the groups' sums
    apart. A batched `tl.dot` would need no zeros, but Triton has miscompiled those in loops.
    """
    GROUPS: tl.constexpr = WIDTH // GROUP
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    sources = tl.minimum(outputs, OUTPUT_COUNT - 1)  # Past the end the last output repeats, and its sums are dropped.
    columns, lanes = tl.arange(0, AT_ONCE * ROWS)[None, :], tl.arange(0, AT_ONCE * GROUP)[:, None]
    rows, is_own = first_row + columns % ROWS, lanes // GROUP == columns // ROWS
    totals = tl.full((OUTPUTS, AT_ONCE * ROWS), 0, tl.float32)
    for start in range(0, WIDTH, AT_ONCE * GROUP):
        groups = start // GROUP + columns // ROWS
        in_x, x_groups = (rows < row_count) & (groups < GROUPS), rows * GROUPS + groups
        weights = load_levels(codes, sources, start, AT_ONCE * GROUP, WIDTH, BITS, OFFSET, LOW_TABLE, HIGH_TABLE)
        inputs = tl.load(x_levels + rows * WIDTH + start + lanes, in_x & is_own, 0)
        sums = tl.dot(weights, inputs, out_dtype=tl.int32).to(tl.float32)
        factors = load_factors(scales, steps, sources, groups, 0, WIDTH, GROUP, BLOCK, FLOORS)
        totals = tl.fma(sums, factors * tl.load(x_scales + x_groups, in_x, 0.0), totals)
        if FLOORS:
            floors = load_factors(scales, steps, sources, groups, 1, WIDTH, GROUP, BLOCK, FLOORS)
            totals -= floors * tl.load(x_sums + x_groups, in_x, 0.0)
    rows = first_row + tl.arange(0, ROWS)[None, :]
    total = tl.sum(totals.reshape(OUTPUTS, AT_ONCE, ROWS), 1)
    tl.store(y + rows * OUTPUT_COUNT + outputs, total, (outputs < OUTPUT_COUNT) & (rows < row_count))


def round_activations(x: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    """The int8 levels `[rows, groups, columns of a group]`, each group's scale, and its sum if there are floors."""
    rows, columns = x.shape[0], int(x.shape[1])
    groups, at_once = scheme.padded(columns) // scheme.group, _ROUNDED_AT_ONCE // scheme.group
    levels, scales = x.new_empty(rows, groups, scheme.group, dtype=torch.int8), x.new_empty(rows, groups)
    sums = x.new_empty(rows, groups) if scheme.scaling == "floors" else None
    wrap_triton(_round)[(divide_up(rows * groups, at_once),)](
        x.contiguous(), levels, scales, sums, rows,
        COLUMNS=columns, GROUPS=groups, GROUP=scheme.group, ROTATED=scheme.rotated, AT_ONCE=at_once,
    )  # fmt: skip
    return levels, scales, sums


def _tiles(group: int) -> tuple[Tile, Tile]:
    """Few rows wait for memory, so they take many small programs that each read long runs of the matrix.

    Many rows take as few groups at once as they can: a matrix instruction for int8 sums 32 columns.
    """
    least = divide_up(32, group)
    few = {"ROWS": 4, "OUTPUTS": 512 if INTERPRETED else 16, "AT_ONCE": 256 // group, "num_stages": 3}
    many = {"ROWS": 64 // least, "OUTPUTS": 512 if INTERPRETED else 32, "AT_ONCE": least, "num_stages": 4}
    return few, many


def _output(x: Tensor, codes: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


@operator(
    "triton_quantized_product", "(Tensor x, Tensor codes, Tensor scales, Tensor? steps, str format) -> Tensor", _output
)
def quantized_product(x: Tensor, codes: Tensor, scales: Tensor, steps: Tensor | None, format: str) -> Tensor:
    """`formats.quantized.multiply`, from and to float32."""
    scheme, rows, outputs, y = SCHEMES[format], x.shape[0], int(codes.shape[0]), _output(x, codes)
    matrix = codes.contiguous(), scales.contiguous(), None if steps is None else steps.contiguous()
    rounded, constants = round_activations(x, scheme), constants_of(scheme, int(x.shape[1]))
    for tile, chosen in tiles_by_rows(rows, _FEW_ROWS, *_tiles(scheme.group)):
        grid = (chosen * divide_up(rows, tile["ROWS"]), divide_up(outputs, tile["OUTPUTS"]))
        wrap_triton(_multiply)[grid](*rounded, *matrix, y, rows, OUTPUT_COUNT=outputs, **constants, **tile)
    return y
