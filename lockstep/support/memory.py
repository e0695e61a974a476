"""Gives a module's buffers their memory."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from lockstep.support.errors import OutOfMemoryError
from lockstep.support.sizes import gigabytes, round_up

_CACHE_LINE = 64
HUGE_PAGE = 2 << 20


def allocate_weights(module: nn.Module, device: torch.device) -> None:
    """Replace the meta buffers of `module` with zeros on `device`.

    On a CPU they share one mapping of huge pages, from which decoding reads about a quarter faster.
    """
    buffers = _meta_buffers(module)
    size = sum(round_up(buffer.nbytes, _CACHE_LINE) for *_, buffer in buffers)
    if size > (free := free_memory(device)):
        raise OutOfMemoryError(
            f"the weights need {gigabytes(size)} but {device} has {gigabytes(free)} free: "
            "try int8 or int4 weights, or tensor parallelism"
        )
    arena, offset = _map(size, "MADV_HUGEPAGE") if device.type == "cpu" else None, 0
    for owner, name, buffer in buffers:
        zeros = torch.zeros_like(buffer, device=device) if arena is None else _view(arena, offset, buffer)
        setattr(owner, name, zeros)
        offset += round_up(buffer.nbytes, _CACHE_LINE)


def allocate_cache(module: nn.Module, device: torch.device) -> None:
    allocate_lazily(module, device, "a KV cache", huge_pages=False)


def allocate_lazily(module: nn.Module, device: torch.device, what: str, huge_pages: bool = True) -> None:
    """Replace the meta buffers of `module` with zeros. On a CPU they take memory only where they are written."""
    buffers = _meta_buffers(module)
    try:
        for owner, name, buffer in buffers:
            if device.type == "cpu":
                advice = "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE"
                setattr(owner, name, _view(_map(buffer.nbytes, advice), 0, buffer))
            else:
                setattr(owner, name, torch.zeros_like(buffer, device=device))
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        size = sum(buffer.nbytes for *_, buffer in buffers)
        raise OutOfMemoryError(f"{what} of {gigabytes(size)} does not fit on {device}") from error


def discard(pages: Tensor) -> None:
    """Hand back the memory of some whole pages from `allocate_lazily`, if the system allows. Their content is lost."""
    with suppress(AttributeError, OSError, TypeError):
        if pages.is_cpu:
            start, size = ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(pages.nbytes)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


def release_buffers(module: nn.Module) -> None:
    """Empty the buffers of `module` in place, and hand their memory back.

    Dropping the module would not do it: a compiler's caches, a traceback or a stream may still refer to it.
    """
    on_gpu = any(buffer.is_cuda for buffer in module.buffers())
    for buffer in module.buffers():
        buffer.set_()  # type: ignore[call-overload]  # Its stub lacks the form with no source.
    if on_gpu:
        torch.cuda.empty_cache()


def release_freed_memory() -> None:
    """Hand back to the system what parsing and converting have freed. glibc would keep tens of megabytes."""
    with suppress(AttributeError, OSError, TypeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


def _meta_buffers(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if buffer.is_meta
    ]


def _map(size: int, advice: str) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only Linux takes this advice, and not every build of it.
        mapping.madvise(getattr(mmap, advice))
    return mapping


def _view(mapping: mmap.mmap, offset: int, like: Tensor) -> Tensor:
    return torch.frombuffer(mapping, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape).detach()


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        # The driver counts what PyTorch keeps for reuse, such as a closed engine's weights, as taken.
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept
    free = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free
