"""The product of activations with an int8 or int4 matrix, on integer tensor cores.

A group of 32 values is exactly one step of an int8 matrix instruction, so its sum is an exact integer,
which its two scales then turn into float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.formats import quantized as formats
from lockstep.kernels.triton.ops import INTERPRETED, operator, tiles_by_rows, wrap_triton
from lockstep.support.sizes import divide_up

_GROUP = tl.constexpr(formats.GROUP)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Floats near this one are whole numbers.

# Few rows wait for memory, so they take many small programs that each read long runs of the matrix.
_FEW_ROWS = 16
_FEW = {"ROWS": 4, "OUTPUTS": 512 if INTERPRETED else 16, "STEP": 8, "num_stages": 3}
_MANY = {"ROWS": 64, "OUTPUTS": 512 if INTERPRETED else 32, "STEP": 1, "num_stages": 4}


@triton.jit(do_not_specialize=["rows"])
def _round(
    x: tl.tensor, levels: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, GROUPS: tl.constexpr, NIBBLES: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Round `AT_ONCE` groups of activations to int8. For int4 weights, they take the order in which those unpack."""
    groups = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    row, lanes = groups // GROUPS, tl.arange(0, _GROUP)[None, :]
    columns = groups % GROUPS * _GROUP + (lanes // 2 + lanes % 2 * (_GROUP // 2) if NIBBLES else lanes)
    values = tl.load(x + row * COLUMNS + columns, (row < rows) & (columns < COLUMNS), 0.0)
    scale = tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), 127.0)
    rounded = tl.div_rn(values, tl.maximum(scale, 1e-30)) + _ROUNDER - _ROUNDER
    tl.store(levels + groups * _GROUP + lanes, rounded.to(tl.int8), row < rows)
    # A maximum passes over NaN and int8 cannot hold it, but it must reach the logits to be reported.
    tl.store(scales + groups, scale + tl.sum(values * 0, 1, keep_dims=True), row < rows)


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    levels: tl.tensor, level_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, y: tl.tensor,
    row_count: tl.tensor, OUTPUT_COUNT: tl.constexpr, GROUPS: tl.constexpr, NIBBLES: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Take `STEP` groups at a time through one plain product, in which each has `ROWS` columns of its own.

    A column holds one row's levels for its group and zeros for the other groups, which keeps the groups' sums
    apart. A batched `tl.dot` would need no zeros, but Triton has miscompiled those in loops.
    """
    BYTES: tl.constexpr = _GROUP // 2 if NIBBLES else _GROUP
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    columns, lanes = tl.arange(0, STEP * ROWS)[None, :], tl.arange(0, STEP * _GROUP)[:, None]
    rows, is_output = first_row + columns % ROWS, outputs < OUTPUT_COUNT
    totals = tl.full((OUTPUTS, STEP * ROWS), 0, tl.float32)
    for start in range(0, GROUPS, STEP):
        places = start * BYTES + tl.arange(0, STEP * BYTES)[None, :]
        code = tl.load(codes + outputs * (GROUPS * BYTES) + places, is_output & (places < GROUPS * BYTES), 0)
        if NIBBLES:
            weights = tl.join(code & 15, code >> 4).reshape(OUTPUTS, STEP * _GROUP).to(tl.int8) - 8
        else:
            weights = (code ^ 128).to(tl.int8)
        groups = start + columns // ROWS
        in_x, is_own = (rows < row_count) & (groups < GROUPS), lanes // _GROUP == columns // ROWS
        level = tl.load(levels + (rows * GROUPS + start) * _GROUP + lanes, in_x & is_own, 0)
        sums = tl.dot(weights, level, out_dtype=tl.int32).to(tl.float32)
        scale = tl.load(scales + outputs * GROUPS + groups, is_output & (groups < GROUPS), 0.0).to(tl.float32)
        totals = tl.fma(sums * scale, tl.load(level_scales + rows * GROUPS + groups, in_x, 0.0), totals)
    rows = first_row + tl.arange(0, ROWS)[None, :]
    total = tl.sum(totals.reshape(OUTPUTS, STEP, ROWS), 1)
    tl.store(y + rows * OUTPUT_COUNT + outputs, total, is_output & (rows < row_count))


def _output(x: Tensor, codes: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


@operator("triton_quantized_product", "(Tensor x, Tensor codes, Tensor scales, int bits) -> Tensor", _output)
def quantized_product(x: Tensor, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """`round_activations(x) @ dequantize(codes, scales, bits).T`, from and to float32."""
    x, codes, scales = x.contiguous(), codes.contiguous(), scales.contiguous()
    rows, outputs, groups = x.shape[0], int(codes.shape[0]), int(scales.shape[1])
    sizes = {"GROUPS": groups, "NIBBLES": int(bits) == 4}
    levels, level_scales = (
        x.new_empty(rows, groups, formats.GROUP, dtype=torch.int8),
        x.new_empty(rows, groups),
    )
    at_once = 1024 if INTERPRETED else 16
    wrap_triton(_round)[(divide_up(rows * groups, at_once),)](
        x, levels, level_scales, rows, COLUMNS=int(x.shape[1]), AT_ONCE=at_once, **sizes
    )

    y = _output(x, codes)
    for tile, chosen in tiles_by_rows(rows, _FEW_ROWS, _FEW, _MANY):
        grid = (chosen * divide_up(rows, tile["ROWS"]), divide_up(outputs, tile["OUTPUTS"]))
        wrap_triton(_multiply)[grid](
            levels, level_scales, codes, scales, y, rows, OUTPUT_COUNT=outputs, **sizes, **tile
        )
    return y
