"""The GPU back end. Importing it imports Triton and registers the `torch.ops.lockstep.triton_*` ops."""

from lockstep.kernels.triton import attention, experts, linear, lookup, resample, sample
from lockstep.kernels.triton.ops import INTERPRETED

__all__ = ["INTERPRETED", "attention", "experts", "linear", "lookup", "resample", "sample"]
