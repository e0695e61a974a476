"""The product of activations with a 16-bit matrix, with a float32 result.

PyTorch's products round their result to the matrix's type. It has one that does not, `torch.mm(out_dtype=...)`,
but AOTInductor cannot call it in PyTorch 2.11.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.triton.arithmetic import add_product, round_to
from lockstep.kernels.triton.ops import INTERPRETED, operator, tiles_by_rows, wrap_triton
from lockstep.support.sizes import divide_up

_FEW = {"ROWS": 16, "OUTPUTS": 512 if INTERPRETED else 64, "STEP": 64, "num_stages": 4}
_MANY = {"ROWS": 64, "OUTPUTS": 512 if INTERPRETED else 64, "STEP": 64, "num_stages": 3, "num_warps": 8}


@triton.jit(do_not_specialize=["row_count"])
def _project(
    x: tl.tensor, weights: tl.tensor, y: tl.tensor, row_count: tl.tensor,
    OUTPUT_COUNT: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    totals = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for start in range(0, COLUMNS, STEP):
        columns = start + tl.arange(0, STEP)
        across, down = columns[None, :], columns[:, None]
        values = tl.load(x + rows * COLUMNS + across, (rows < row_count) & (across < COLUMNS), 0.0)
        weight = tl.load(weights + outputs * COLUMNS + down, (outputs < OUTPUT_COUNT) & (down < COLUMNS), 0.0)
        totals = add_product(round_to(values, weights.dtype.element_ty), weight, totals)
    tl.store(y + rows * OUTPUT_COUNT + outputs, totals, (rows < row_count) & (outputs < OUTPUT_COUNT))


def _output(x: Tensor, weights: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weights.shape[0])


@operator("triton_dense_product", "(Tensor x, Tensor weights) -> Tensor", _output)
def dense_product(x: Tensor, weights: Tensor) -> Tensor:
    """`x @ weights.T`, from and to float32. `x` is first rounded to the type of `weights`."""
    x, weights = x.contiguous(), weights.contiguous()
    rows, outputs, y = x.shape[0], int(weights.shape[0]), _output(x, weights)
    for tile, chosen in tiles_by_rows(rows, _FEW["ROWS"], _FEW, _MANY):
        grid = (chosen * divide_up(rows, tile["ROWS"]), divide_up(outputs, tile["OUTPUTS"]))
        wrap_triton(_project)[grid](x, weights, y, rows, OUTPUT_COUNT=outputs, COLUMNS=int(x.shape[1]), **tile)
    return y
