"""A mixture of experts: it chooses a few gated feed-forwards for each token, runs them and adds them up.

The choice is made inside the op, so a step is the same graph whatever the tokens choose. All the experts' matrices
lie in two stacks. With `stride` rows to an expert, expert e of the `up` stack has these:

    e * stride    gate 0, value 0, gate 1, value 1, ... and then padding, as `formats.matrix.rows_in_stack` asks
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.kernels.formats.matrix import FORMATS, Matrix
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, multiply
from lockstep.kernels.library import call, declare, library
from lockstep.kernels.ops.linear import ACTIVATION_CODES, ACTIVATIONS
from lockstep.kernels.ops.norm import Norm, normalize


class Routing(NamedTuple):
    """How a router's logits become the weights of the chosen experts."""

    experts: int
    chosen: int
    sigmoid: bool = False  # The scores are the logits' softmax, or else their sigmoids.
    normalized: bool = True  # If True, the chosen scores are scaled to add up to 1.
    preferences: Tensor | None = None  # These are added to the scores for the choice alone. A tie goes to the first.
    scales: Tensor | None = None  # At last, each expert's weight is multiplied by its scale.


def experts(
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    up: Matrix,
    down: Matrix,
    *,
    norm: Norm | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: tuple[float, float] = (0.0, 0.0),
    shared: Tensor | None = None,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + scale * sum(weight * expert(norm(x)))`, from and to float32 `[tokens, dim]`.

    `shared` is the output of an expert that serves every token. `logits` `[tokens, experts]` then has one more
    column, whose sigmoid is that one's weight. A `clamp` (limit, slope) whose limit is not 0 replaces the activation
    with gpt-oss's. Except in the reference, a token's result does not depend on the other tokens.
    """
    op = getattr(torch.ops.lockstep, f"{up.backend}_experts")
    return call(
        op.default,
        x, *(norm or (None, None, 0.0)), logits, *routing, *up.operands(), up_bias, *down.operands(), down_bias,
        down.columns, ACTIVATION_CODES[activation], *clamp, shared, scale, residual,
    )  # fmt: skip


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """For each token and expert, whether it is chosen, and its weight."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
    ranks = scores if routing.preferences is None else scores + routing.preferences
    best = ranks.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen]
    is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True)
    weights = scores.where(is_chosen, 0)
    if routing.normalized:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return is_chosen, weights if routing.scales is None else weights * routing.scales


def activate(products: Tensor, activation: str, clamp: tuple[float, float]) -> Tensor:
    """An expert's hidden layer, from its gates and values in turn."""
    (gate, value), (limit, slope) = products.unflatten(1, (-1, 2)).unbind(2), clamp
    if not limit:
        return ACTIVATIONS[activation](gate) * value
    gate = gate.clamp(max=limit)
    return gate * (gate * slope).sigmoid() * (value.clamp(-limit, limit) + 1)


class _Stack(NamedTuple):
    data: Tensor
    scales: Tensor | None
    steps: Tensor | None
    format: int
    rows: int
    bias: Tensor | None

    def multiply(self, x: Tensor, expert: int, experts: int) -> Tensor:
        def own(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (experts, -1))[expert]

        if self.scales is None:
            y = x @ own(self.data).float().T
        else:
            quantized = Quantized(own(self.data), own(self.scales), None if self.steps is None else own(self.steps))
            y = multiply(x, quantized, SCHEMES[FORMATS[self.format]])
        return y if self.bias is None else y + own(self.bias)


def _reference(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, eps: float, logits: Tensor, *rest: Any
) -> Tensor:
    routing, up, down = Routing(*rest[:6]), _Stack(*rest[6:12]), _Stack(*rest[12:18])
    _, activation, limit, slope, shared, scale, residual = rest[18:]
    if norm_weight is not None:
        x = normalize(x, Norm(norm_weight, norm_bias, eps), backend="reference")
    is_chosen, weights = route(logits[:, : routing.experts], routing)
    total = torch.zeros_like(x) if shared is None else logits[:, -1:].sigmoid() * shared
    for expert in is_chosen.any(dim=0).nonzero()[:, 0].tolist():
        own = is_chosen[:, expert]
        hidden = activate(up.multiply(x[own], expert, routing.experts), list(ACTIVATIONS)[activation], (limit, slope))
        total[own] += weights[own, expert, None] * down.multiply(hidden, expert, routing.experts)
    return total * scale if residual is None else residual + total * scale


def experts_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


_STACK = "Tensor {0}, Tensor? {0}_scales, Tensor? {0}_extras, int {0}_format, int {0}_rows, Tensor? {0}_bias"
ARGUMENTS = (
    "(Tensor x, Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor logits, int experts, int chosen,"
    " bool sigmoid, bool normalized, Tensor? preferences, Tensor? expert_scales,"
    f" {_STACK.format('up')}, {_STACK.format('down')}, int hidden, int activation, float limit, float slope,"
    " Tensor? shared, float scale, Tensor? residual) -> Tensor"
)
declare("cpu_experts" + ARGUMENTS)(experts_shape)
declare("reference_experts" + ARGUMENTS)(experts_shape)
library.impl("reference_experts", _reference, "CompositeExplicitAutograd")
