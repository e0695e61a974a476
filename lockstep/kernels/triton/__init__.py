"""The GPU back end. Importing it imports Triton and registers the `torch.ops.lockstep.triton_*` ops."""

from lockstep.kernels.triton import attention, convolution, delta_rule, experts, linear, lookup, norm, resample, sample
from lockstep.kernels.triton.ops import INTERPRETED

__all__ = [
    "INTERPRETED",
    "attention",
    "convolution",
    "delta_rule",
    "experts",
    "linear",
    "lookup",
    "norm",
    "resample",
    "sample",
]
