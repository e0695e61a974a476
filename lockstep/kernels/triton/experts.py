"""`kernels.ops.experts`. Tokens are grouped by expert only for the products, where rows do not affect each other."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.formats.matrix import FORMATS
from lockstep.kernels.ops import experts as contract
from lockstep.kernels.ops.linear import ACTIVATIONS
from lockstep.kernels.ops.norm import Norm
from lockstep.kernels.triton.activations import sigmoid
from lockstep.kernels.triton.ops import INTERPRETED, contiguous, operator, wrap_triton
from lockstep.kernels.triton.product import Finish, Weights, multiply
from lockstep.kernels.triton.routing import route
from lockstep.support.sizes import divide_up

_ROWS, _OUTPUTS = 64 if INTERPRETED else 1, 512


@triton.jit(do_not_specialize=["token_count"])
def _combine(
    outputs: tl.tensor, weights: tl.tensor, logits: tl.tensor, shared: tl.tensor, residual: tl.tensor, y: tl.tensor,
    token_count: tl.tensor, DIM: tl.constexpr, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Add up a token's experts, from its best to its worst."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    present = tokens < token_count
    at, inside = tokens * DIM + columns, present & (columns < DIM)
    totals = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    if shared is not None:
        totals = sigmoid(tl.load(logits + tokens * (EXPERTS + 1) + EXPERTS, present, 0.0))
        totals *= tl.load(shared + at, inside, 0.0)
    for choice in tl.static_range(CHOSEN):
        pairs = tokens * CHOSEN + choice
        own = tl.load(outputs + pairs * DIM + columns, inside, 0.0)
        totals = tl.fma(tl.load(weights + pairs, present, 0.0), own, totals)
    totals = totals * SCALE if residual is None else tl.fma(totals, SCALE, tl.load(residual + at, inside, 0.0))
    tl.store(y + at, totals, inside)


@operator("triton_experts", contract.ARGUMENTS, contract.experts_shape)
def experts(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, eps: float, logits: Tensor, experts: int,
    chosen: int, sigmoid: bool, normalized: bool, preferences: Tensor | None, expert_scales: Tensor | None,
    up: Tensor, up_scales: Tensor | None, up_extras: Tensor | None, up_format: int, up_rows: int,
    up_bias: Tensor | None, down: Tensor, down_scales: Tensor | None, down_extras: Tensor | None, down_format: int,
    down_rows: int, down_bias: Tensor | None, hidden: int, activation: int, limit: float, slope: float,
    shared: Tensor | None, scale: float, residual: Tensor | None,
) -> Tensor:  # fmt: skip
    x, logits, chosen = x.contiguous(), logits.contiguous(), int(chosen)
    members, weights = route(logits, contract.Routing(experts, chosen, sigmoid, normalized, preferences, expert_scales))
    norm = None if norm_weight is None else Norm(norm_weight, norm_bias, eps)
    gating = Finish(up_bias, None, None, list(ACTIVATIONS)[activation], True, float(limit), float(slope))
    ups = Weights(up, up_scales, up_extras, FORMATS[up_format])
    downs = Weights(down, down_scales, down_extras, FORMATS[down_format])
    activated = multiply(x, norm, ups, gating, members=members, repeats=chosen)
    outputs, y = multiply(activated, None, downs, Finish(down_bias), members=members), x.new_empty(x.shape)
    tokens, dim = x.shape[0], int(x.shape[1])
    wrap_triton(_combine)[divide_up(tokens, _ROWS), divide_up(dim, _OUTPUTS)](
        outputs, weights, logits, *contiguous(shared, residual), y, tokens, DIM=dim, EXPERTS=int(experts),
        CHOSEN=chosen, SCALE=float(scale), ROWS=_ROWS, OUTPUTS=_OUTPUTS,
    )  # fmt: skip
    return y
