"""Sends several small arrays to a device without waiting for the work that is queued on it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy
import torch
from torch import Tensor

from lockstep.support.sizes import round_up

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that lacks it.


def to_device(arrays: Sequence[numpy.ndarray], device: torch.device) -> list[Tensor]:
    """On a CPU, the tensors share the memory of the arrays."""
    return list(map(torch.from_numpy, arrays)) if device.type == "cpu" else in_one_copy(arrays, device)


def in_one_copy(arrays: Sequence[numpy.ndarray], device: torch.device) -> list[Tensor]:
    *starts, total = accumulate((round_up(array.nbytes, _ALIGNMENT) for array in arrays), initial=0)
    # PyTorch does not hand pinned memory out again until the copy from it is done.
    host = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    staged = host.numpy()
    for start, array in zip(starts, arrays, strict=True):
        staged[start : start + array.nbytes] = array.reshape(-1).view(numpy.uint8)
    memory = host.to(device, non_blocking=True)
    return [
        memory[start : start + array.nbytes].view(torch.from_numpy(array).dtype).view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]
