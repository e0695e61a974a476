"""How far apart distributions are, by the measure with which DoLa chooses a layer."""

import torch
from torch import Tensor

from lockstep.kernels.library import Backend, call, declare


def divergences(logprobs: Tensor, *, backend: Backend) -> Tensor:
    """KL(M || P) + KL(M || Q) for the first row P and each other row Q of float32 `logprobs`, where M is their mean.

    This is the reverse of the textbook Jensen-Shannon divergence, as transformers had it. The result is `[rows - 1]`.
    """
    if backend == "cpu":
        return call(torch.ops.lockstep.cpu_divergences.default, logprobs)
    first, others = logprobs[:1], logprobs[1:]
    mean = ((first.exp() + others.exp()) * 0.5).clamp(min=1e-37)
    return ((2 * mean.log() - first - others) * mean).sum(dim=1)


@declare("cpu_divergences(Tensor logprobs) -> Tensor")
def _divergences_shape(logprobs: Tensor) -> Tensor:
    return logprobs.new_empty(logprobs.shape[0] - 1)
