"""Acts on the check of the kernels, in the same way on every rank."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from lockstep.engine.checking.kernels import Findings, check_kernels
from lockstep.engine.checking.twins import twin
from lockstep.kernels.backends import set_compute_threads
from lockstep.models.decoder import Decoder
from lockstep.models.sharding.ranks import Ranks, shared_cause
from lockstep.support.errors import BuildError
from lockstep.support.progress import activity


def trusted(
    models: list[Decoder], cache_dtypes: Sequence[torch.dtype], max_seq_len: int | None, most_tokens: int,
    may_fall_back: bool, ranks: Ranks | None,
) -> list[Decoder]:  # fmt: skip
    """`models`, or the same weights on the reference back end if the Triton kernels fail on any of them."""
    # The check has a thread of its own, whose GPU and ranks it can set without touching the caller's.
    with activity("Checking the Triton kernels against the reference"), ThreadPoolExecutor(1) as thread:
        found = [
            thread.submit(_check, model, dtype, max_seq_len, most_tokens).result()
            for model, dtype in zip(models, cache_dtypes, strict=True)
        ]
    fault = shared_cause(next((each.fault for each in found if each.fault), None), "the check of the kernels", ranks)
    if fault is None:
        # A draft model only guesses, so its bits change no result.
        if found[0].variance and models[0].storage.invariant:
            warnings.warn(f"Results may depend on the batch on this GPU, because {found[0].variance}", stacklevel=2)
        return models
    if not may_fall_back or not _still_works(models[0].device):
        raise BuildError(f'{fault}. backend="reference" does without these kernels')
    warnings.warn(f"Running on the slower reference back end, because {fault}", stacklevel=2)
    return [twin(model, "reference") for model in models]


def _check(model: Decoder, cache_dtype: torch.dtype, max_seq_len: int | None, most_tokens: int) -> Findings:
    set_compute_threads(1, "triton")
    if model.device.type == "cuda":
        torch.cuda.set_device(model.device)
    _Alone().bind()
    length = min(max_seq_len or model.config.max_positions, model.config.max_positions)
    try:
        return check_kernels(model, cache_dtype, length, most_tokens)
    except torch.OutOfMemoryError:
        warnings.warn("The Triton kernels are unchecked, because the reference ran out of memory", stacklevel=1)
        return Findings()


class _Alone(Ranks):
    """A rank checks its own share. With no sum over ranks, one that fails halfway leaves no other waiting."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1

    def sum(self, x: Tensor) -> Tensor:
        return x.clone()


def _still_works(device: torch.device) -> bool:
    """After an access to a wrong address, CUDA fails every later call of the process."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:
        return False
    return True
