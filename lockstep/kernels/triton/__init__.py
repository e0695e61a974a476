"""The GPU back end. Importing it imports Triton and registers the `torch.ops.lockstep.triton_*` ops."""

from lockstep.kernels.triton import adapters, attention, dense, lookup, quantized, sample
from lockstep.kernels.triton.ops import INTERPRETED

__all__ = ["INTERPRETED", "adapters", "attention", "dense", "lookup", "quantized", "sample"]
