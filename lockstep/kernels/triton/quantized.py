"""The product of activations with an int8 or int4 matrix, on integer tensor cores.

A group of 32 values is exactly one step of an int8 matrix instruction, so its sum is an exact integer,
which its two scales then turn into float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.library import wrap_triton

from lockstep.kernels import quantized as formats
from lockstep.kernels.triton.ops import INTERPRETED, divide_up, operator

_GROUP = tl.constexpr(formats.GROUP)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Floats near this one are whole numbers.

# Few rows wait for memory, so they take many small programs that each read long runs of the matrix.
_FEW_ROWS = 16
_FEW = {"ROWS": _FEW_ROWS, "OUTPUTS": 512 if INTERPRETED else 16, "STEP": 8, "num_stages": 3}
_MANY = {"ROWS": 64, "OUTPUTS": 512 if INTERPRETED else 32, "STEP": 4, "num_stages": 2}


@triton.jit(do_not_specialize=["rows"])
def _round(
    x: tl.tensor, levels: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, GROUPS: tl.constexpr, PACKED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Round `BLOCK` groups of activations to int8. For int4 weights, in the order in which those unpack."""
    groups = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, lanes = groups // GROUPS, tl.arange(0, _GROUP)[None, :]
    columns = groups % GROUPS * _GROUP + (lanes // 2 + lanes % 2 * (_GROUP // 2) if PACKED else lanes)
    values = tl.load(x + row * COLUMNS + columns, (row < rows) & (columns < COLUMNS), 0.0)
    scale = tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), 127.0)
    rounded = tl.div_rn(values, tl.maximum(scale, 1e-30)) + _ROUNDER - _ROUNDER
    tl.store(levels + groups * _GROUP + lanes, rounded.to(tl.int8), row < rows)
    # A maximum passes over NaN and int8 cannot hold it, but it must reach the logits to be reported.
    tl.store(scales + groups, scale + tl.sum(values * 0, 1, keep_dims=True), row < rows)


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    levels: tl.tensor, level_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, y: tl.tensor,
    row_count: tl.tensor, OUTPUT_COUNT: tl.constexpr, GROUPS: tl.constexpr, PACKED: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are `[STEP, OUTPUTS, ROWS]`: warps share out `STEP` groups at a time and add up at the end."""
    BYTES: tl.constexpr = _GROUP // 2 if PACKED else _GROUP
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, None, :]
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :, None]
    totals = tl.full((STEP, OUTPUTS, ROWS), 0, tl.float32)
    for start in range(0, GROUPS, STEP):
        groups = start + tl.arange(0, STEP)[:, None, None]
        of_matrix, in_matrix = outputs * GROUPS + groups, (outputs < OUTPUT_COUNT) & (groups < GROUPS)
        of_x, in_x = rows * GROUPS + groups, (rows < row_count) & (groups < GROUPS)
        code = tl.load(codes + of_matrix * BYTES + tl.arange(0, BYTES)[None, None, :], in_matrix, 0)
        if PACKED:
            weights = tl.join(code & 15, code >> 4).reshape(STEP, OUTPUTS, _GROUP).to(tl.int8) - 8
        else:
            weights = (code ^ 128).to(tl.int8)
        level = tl.load(levels + of_x * _GROUP + tl.arange(0, _GROUP)[None, :, None], in_x, 0)
        sums = tl.dot(weights, level, out_dtype=tl.int32).to(tl.float32)
        scale = tl.load(scales + of_matrix, in_matrix, 0.0).to(tl.float32)
        totals = tl.fma(sums * scale, tl.load(level_scales + of_x, in_x, 0.0), totals)
    present = (rows < row_count) & (outputs < OUTPUT_COUNT)
    tl.store(y + rows * OUTPUT_COUNT + outputs, tl.sum(totals, 0, keep_dims=True), present)


def _output(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


@operator("triton_quantized_product", "(Tensor x, Tensor codes, Tensor scales) -> Tensor", _output)
def quantized_product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`round_activations(x) @ dequantize(codes, scales).T`, from and to float32."""
    x, codes, scales = x.contiguous(), codes.contiguous(), scales.contiguous()
    rows, outputs, groups = x.shape[0], int(codes.shape[0]), int(scales.shape[1])
    sizes = {"GROUPS": groups, "PACKED": int(codes.shape[1]) < groups * formats.GROUP}
    levels, level_scales = (
        x.new_empty(rows, groups, formats.GROUP, dtype=torch.int8),
        x.new_empty(rows, groups),
    )
    block = 1024 if INTERPRETED else 16
    wrap_triton(_round)[(divide_up(rows * groups, block),)](
        x, levels, level_scales, rows, COLUMNS=int(x.shape[1]), BLOCK=block, **sizes
    )

    y = _output(x, codes, scales)
    # A graph with a symbolic row count holds both launches, and one of the two grids is empty.
    many = torch.sym_min(1, rows // (_FEW_ROWS + 1))
    for tile, chosen in (_FEW, 1 - many), (_MANY, many):
        if not statically_known_true(chosen == 0):
            grid = (chosen * divide_up(rows, tile["ROWS"]), divide_up(outputs, tile["OUTPUTS"]))
            wrap_triton(_multiply)[grid](
                levels, level_scales, codes, scales, y, rows, OUTPUT_COUNT=outputs, **sizes, **tile
            )
    return y
