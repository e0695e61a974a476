"""How many cores this process may use, and thread counts that apply to one thread alone."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Physical cores, within the process's CPU affinity and its control groups' quotas."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    own = ["/"]
    with suppress(OSError):
        own += [line.split(":", 2)[2] for line in membership.read_text().splitlines()]
    for group in {group.relative_to("/") for path in map(Path, own) for group in (path, *path.parents)}:
        version_1 = [cgroups / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([cgroups / group / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # No such controller, or a quota of "max".
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    limits.append(max(1, math.floor(quota / period)))
    return min(limits)


def set_torch_threads(threads: int) -> None:
    """Set the threads of PyTorch's own operators for this thread. `torch.set_num_threads` would affect others."""
    torch.get_num_threads()  # The first call on a thread resets its count.
    with suppress(AttributeError, OSError):  # A build of PyTorch without OpenMP has one shared pool.
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(threads)
