"""A matrix product with the norm before it and the bias, activation and residual after it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.formats.matrix import Matrix, PanelMatrix
from lockstep.kernels.formats.quantized import SCHEMES, Quantized, multiply
from lockstep.kernels.library import call, declare
from lockstep.kernels.ops.adapters import Adapters, adapt, operands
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
    `activation(gate) * value`. On the CPU back end a row's result does not depend on the other rows.
    A GPU rounds the product to a 16-bit matrix's type unless it must be `precise`, as logits must.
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
    if norm is not None:
        x = normalize(x, norm, backend="reference")
    y = adapt(_product(x, matrix, precise), x, adapters, matrix.backend)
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
        if precise and matrix.backend == "triton" and matrix.data.dtype != torch.float32:
            return torch.ops.lockstep.triton_dense_product.default(x, matrix.data)
        # A GPU multiplies in the weights' own type, and the interpreted back end rehearses that. Otherwise a CPU
        # would be slower for it, as well as less exact.
        narrow = (x.is_cuda or matrix.backend == "triton") and not precise
        dtype = matrix.data.dtype if narrow else torch.float32
        return functional.linear(x.to(dtype), matrix.data.to(dtype)).float()
    quantized = Quantized(matrix.data, matrix.scales, matrix.steps)
    if matrix.backend == "triton":
        return torch.ops.lockstep.triton_quantized_product.default(x, *quantized, matrix.format)
    return multiply(x, quantized, SCHEMES[matrix.format])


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
