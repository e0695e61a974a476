"""Some rows of a quantised matrix, decoded in one launch. PyTorch would take dozens to undo the rotation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.formats.quantized import SCHEMES
from lockstep.kernels.triton.decoding import constants_of, load_factors, load_levels
from lockstep.kernels.triton.ops import operator, wrap_triton
from lockstep.kernels.triton.rotation import rotate_back
from lockstep.support.sizes import divide_up

_COLUMNS_AT_ONCE = 512


@triton.jit
def _dequantize(
    ids: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, y: tl.tensor,
    ROW_COUNT: tl.constexpr, COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, OFFSET: tl.constexpr, LOW_TABLE: tl.constexpr, HIGH_TABLE: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, FLOORS: tl.constexpr, ROTATED: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Decode `AT_ONCE` groups of one token's row."""
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * (AT_ONCE * GROUP)
    wanted = tl.load(ids + token + tl.full((1, 1), 0, tl.int64))
    row = tl.minimum(tl.maximum(wanted, 0), ROW_COUNT - 1)
    groups = start // GROUP + tl.arange(0, AT_ONCE)[:, None]
    levels = load_levels(codes, row, start, AT_ONCE * GROUP, WIDTH, BITS, OFFSET, LOW_TABLE, HIGH_TABLE)
    values = levels.reshape(AT_ONCE, GROUP).to(tl.float32)
    values *= load_factors(scales, steps, row, groups, 0, WIDTH, GROUP, BLOCK, FLOORS)
    if FLOORS:
        values -= load_factors(scales, steps, row, groups, 1, WIDTH, GROUP, BLOCK, FLOORS)
    if ROTATED:
        values = rotate_back(values)
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    tl.store(y + token * COLUMNS + columns, tl.where(row == wanted, values, float("nan")), columns < COLUMNS)


def _output(ids: Tensor, codes: Tensor, scales: Tensor, steps: Tensor | None, format: str, columns: int) -> Tensor:
    return ids.new_empty(ids.shape[0], columns, dtype=torch.float32)


@operator(
    "triton_quantized_rows",
    "(Tensor ids, Tensor codes, Tensor scales, Tensor? steps, str format, int columns) -> Tensor",
    _output,
)
def quantized_rows(
    ids: Tensor, codes: Tensor, scales: Tensor, steps: Tensor | None, format: str, columns: int
) -> Tensor:
    """Rows `ids` of `formats.quantized.dequantize`, with its bits. A row that the matrix lacks is NaN."""
    scheme, columns = SCHEMES[format], int(columns)
    matrix = codes.contiguous(), scales.contiguous(), None if steps is None else steps.contiguous()
    y = _output(ids, *matrix, format, columns)
    wrap_triton(_dequantize)[ids.shape[0], divide_up(columns, _COLUMNS_AT_ONCE)](
        ids.contiguous(), *matrix, y, ROW_COUNT=int(codes.shape[0]), COLUMNS=columns, **constants_of(scheme, columns),
        ROTATED=scheme.rotated, AT_ONCE=_COLUMNS_AT_ONCE // scheme.group,
    )  # fmt: skip
    return y
