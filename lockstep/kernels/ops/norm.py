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


def normalize(
    x: Tensor, norm: Norm, residual: Tensor | None = None, factor: Tensor | None = None, *, start: int = 0,
    groups: int = 1, backend: Backend,
) -> Tensor:  # fmt: skip
    """`factor * (residual + norm(x))` for `x` `[rows, columns]` and `factor` `[1]`.

    A norm may be narrower than `x`. It then serves so many `groups` of columns from `start` on, one group at a time,
    and the other columns stay as they are.
    """
    if backend != "reference":
        op = torch.ops.lockstep.cpu_norm if backend == "cpu" else torch.ops.lockstep.triton_norm
        return call(op.default, x, *norm, residual, factor, start, groups)
    shape, stop = norm.weight.shape, start + groups * len(norm.weight)
    y = x[:, start:stop].unflatten(1, (groups, *shape))
    if norm.bias is None:
        y = functional.rms_norm(y, shape, norm.weight, norm.eps).flatten(1)
    else:
        y = functional.layer_norm(y, shape, *norm).flatten(1)
    if stop - start < x.shape[1]:
        y = torch.cat([x[:, :start], y, x[:, stop:]], dim=1)
    y = y if residual is None else residual + y
    return y if factor is None else y * factor


ARGUMENTS = (
    "(Tensor x, Tensor weight, Tensor? bias, float eps, Tensor? residual, Tensor? factor, int start, int groups)"
    " -> Tensor"
)


@declare("cpu_norm" + ARGUMENTS)
def empty_output(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)
