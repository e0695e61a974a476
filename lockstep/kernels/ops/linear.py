"""A matrix product with the norm before it and the bias, activation and residual after it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.formats.matrix import Matrix, PanelMatrix
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, multiply
from lockstep.kernels.library import call, declare
from lockstep.kernels.ops.adapters import Adapters, adapt, operands, triton_operands
from lockstep.kernels.ops.norm import Norm, normalize

# They are in the order of `Activation` in csrc/kernels.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def linear(
    x: Tensor,
    matrix: Matrix,
    *,
    norm: Norm | None = None,
    bias: Tensor | None = None,
    activation: str = "none",
    gated: bool = False,
    softcap: float = 0.0,
    residual: Tensor | None = None,
    scale: float = 1.0,
    times: Tensor | None = None,
    precise: bool = False,
    adapters: Adapters | None = None,
) -> Tensor:
    """`residual + scale * times * softcap(activation(norm(x) @ matrix.T + bias))`, all float32 `[rows, width]`.

    If `gated`, the matrix's rows alternate between gate and value, and the result is half as wide:
    `activation(gate) * value`. Except in the reference, a row's result does not depend on the other rows. A GPU rounds
    the input to a 16-bit matrix's type. A matrix that is not `invariant` goes to the vendor's product, which rounds
    the result too, unless that must be `precise`, as logits must.
    The updates of `adapters` are added to the product, before the bias.
    """
    if x.shape[-1] != matrix.columns:
        raise ValueError(f"x has {x.shape[-1]} columns, but the matrix has {matrix.columns}")
    if isinstance(matrix, PanelMatrix):
        return call(
            torch.ops.lockstep.cpu_linear.default,
            x, *matrix.operands(), *(norm or (None, None, 0.0)),
            bias, ACTIVATION_CODES[activation], gated, softcap, residual, scale, times, *operands(adapters),
        )  # fmt: skip
    if matrix.backend == "triton":
        return torch.ops.lockstep.triton_linear.default(
            x, matrix.data, matrix.scales, matrix.steps, matrix.format, gated, matrix.invariant or precise,
            *(norm or (None, None, 0.0)), bias, activation, softcap, residual, scale, times, *triton_operands(adapters),
        )  # fmt: skip
    if norm is not None:
        x = normalize(x, norm, backend="reference")
    y = adapt(_product(x, matrix, precise), x, adapters)
    if bias is not None:
        y = y + bias
    activate = ACTIVATIONS[activation]
    y = activate(y[:, 0::2]) * y[:, 1::2] if gated else activate(y)
    if softcap:
        y = softcap * torch.tanh(y / softcap)
    if times is not None:
        y = y * times
    if scale != 1:
        y = y * scale
    return y if residual is None else residual + y


def _product(x: Tensor, matrix: Matrix, precise: bool) -> Tensor:
    if matrix.scales is None:
        # A GPU multiplies in the weights' own type. A CPU would be slower for it, as well as less exact.
        dtype = matrix.data.dtype if x.is_cuda and not precise else torch.float32
        return functional.linear(x.to(dtype), matrix.data.to(dtype)).float()
    return multiply(x, Quantized(matrix.data, matrix.scales, matrix.steps), SCHEMES[matrix.format])


@declare(
    "cpu_linear(Tensor x, Tensor data, Tensor? scales, Tensor? extras, int format, int outputs,"
    " Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor? bias, int activation, bool gated, float softcap,"
    " Tensor? residual, float scale, Tensor? times, Tensor? slots, Tensor? table, Tensor? adapted, int site)"
    " -> Tensor"
)
def _linear_shape(
    x: Tensor,
    data: Tensor,
    scales: Tensor | None,
    extras: Tensor | None,
    format: int,
    outputs: int,
    *options: object,
) -> Tensor:
    _norm_weight, _norm_bias, _eps, _bias, _activation, gated, *_ = options
    return x.new_empty(x.shape[0], outputs // 2 if gated else outputs)
