"""Settles the device and the back end that a model runs on."""

import importlib
import importlib.util
import os
import warnings
from typing import get_args

import torch

from lockstep.kernels.cpu.loading import load_kernels
from lockstep.kernels.library import Backend
from lockstep.support.checks import check_choice
from lockstep.support.cores import set_torch_threads
from lockstep.support.errors import BuildError, first_line
from lockstep.support.progress import activity

PREFILL_CHUNK, GPU_PREFILL_CHUNK = 256, 2048


def resolve_device(device: str | torch.device, backend: str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and backend != "cpu" else "cpu"
    try:
        resolved = torch.device(device)
    except RuntimeError:
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:<index>, not {device!r}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(f"device {resolved} was asked for, but PyTorch finds no CUDA GPU")
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"device {resolved} was asked for, but there are {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def resolve_backend(backend: str, device: torch.device, cache_dir: str | os.PathLike[str] | None) -> Backend:
    """Load the back end's operators. Only `"auto"` falls back to the reference."""
    check_choice("backend", backend, ("auto", *get_args(Backend)))
    if backend == "reference":
        return "reference"
    try:
        if backend == "triton" or (backend == "auto" and device.type == "cuda"):
            _load_triton(device)
            return "triton"
        if device.type != "cpu":
            raise ValueError(f"the cpu back end cannot run on {device}")
        load_kernels(cache_dir, activity)
        return "cpu"
    except BuildError as error:
        if backend != "auto":
            raise
        warnings.warn(f"Running on the slower reference back end, because {error}", stacklevel=2)
        return "reference"


def _load_triton(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        raise BuildError("Triton is not installed")
    if importlib.import_module("lockstep.kernels.triton").INTERPRETED:
        return
    if device.type != "cuda":
        raise ValueError("the triton back end needs a GPU, or TRITON_INTERPRET=1 to run on its interpreter")
    try:  # Triton builds its link to the driver on first use, for which it needs a C compiler and Python's headers.
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        raise BuildError(f"Triton cannot reach the GPU: {first_line(error)}") from error


def launches_on_gpu(backend: Backend, device: torch.device) -> bool:
    """Whether a GPU runs our own kernels, which a CUDA graph can then hold. Interpreted ones run on the host."""
    on_gpu = backend == "triton" and device.type == "cuda"
    return on_gpu and not importlib.import_module("lockstep.kernels.triton").INTERPRETED


def default_prefill_chunk(backend: Backend, device: torch.device) -> int:
    """A GPU needs many rows to be busy. The reference stores all of a chunk's attention weights, so it takes few."""
    return GPU_PREFILL_CHUNK if backend == "triton" and device.type == "cuda" else PREFILL_CHUNK


def set_compute_threads(threads: int, backend: Backend) -> None:
    """Give `threads` to whichever does this thread's arithmetic. A second team would spin and slow the first."""
    set_torch_threads(1 if backend == "cpu" else threads)
    if backend == "cpu":
        torch.ops.lockstep.set_threads(threads)
