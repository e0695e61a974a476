"""`kernels.ops.linear` for every format. With few rows it is one launch, and one more if some have adapters."""

from torch import Tensor

from lockstep.kernels.ops.norm import Norm
from lockstep.kernels.triton.adapters import shrink
from lockstep.kernels.triton.ops import contiguous, operator
from lockstep.kernels.triton.product import Finish, Weights, multiply, multiply_by_vendor


def _output(
    x: Tensor, data: Tensor, scales: Tensor | None, steps: Tensor | None, format: str, gated: bool, *_: object
) -> Tensor:
    return x.new_empty(x.shape[0], data.shape[0] // (1 + gated))


@operator(
    "triton_linear",
    "(Tensor x, Tensor data, Tensor? scales, Tensor? steps, str format, bool gated, bool invariant,"
    " Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor? bias, str activation, float softcap, Tensor? residual,"
    " float scale, Tensor? times, Tensor? slots, Tensor? table, Tensor? in_use, int site, int max_rank) -> Tensor",
    _output,
)
def linear(
    x: Tensor, data: Tensor, scales: Tensor | None, steps: Tensor | None, format: str, gated: bool, invariant: bool,
    norm_weight: Tensor | None, norm_bias: Tensor | None, eps: float, bias: Tensor | None, activation: str,
    softcap: float, residual: Tensor | None, scale: float, times: Tensor | None, slots: Tensor | None,
    table: Tensor | None, in_use: Tensor | None, site: int, max_rank: int,
) -> Tensor:  # fmt: skip
    x, norm = x.contiguous(), None if norm_weight is None else Norm(norm_weight, norm_bias, eps)
    data, scales, steps, bias, times, residual = contiguous(data, scales, steps, bias, times, residual)
    finish = Finish(bias, times, residual, activation, gated, SOFTCAP=float(softcap), SCALE=float(scale))
    updates = shrink(x, norm, slots, table, in_use, site, max_rank)
    if not invariant and scales is None:
        return multiply_by_vendor(x, norm, data, finish, updates)
    return multiply(x, norm, Weights(data, scales, steps, format), finish, updates)
