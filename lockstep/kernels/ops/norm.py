"""Layer and RMS normalisation. Most norms run inside `linear`; this op is for those that stand alone."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.library import Backend, call, declare


class Norm(NamedTuple):
    """A layer norm if it has a bias, otherwise an RMS norm. Tensors are float32 `[dim]`."""

    weight: Tensor
    bias: Tensor | None
    eps: float


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None, *, backend: Backend) -> Tensor:
    """Normalise each row of `x` `[rows, dim]` and add `residual`."""
    if backend == "cpu":
        return call(torch.ops.lockstep.cpu_norm.default, x, *norm, residual)
    if norm.bias is None:
        x = functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    else:
        x = functional.layer_norm(x, norm.weight.shape, *norm)
    return x if residual is None else residual + x


@declare("cpu_norm(Tensor x, Tensor weight, Tensor? bias, float eps, Tensor? residual) -> Tensor")
def _norm_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)
