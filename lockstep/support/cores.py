"""How many cores this process may use, and thread counts that apply to one thread alone."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def usable_cores(sysfs: Path = Path("/sys"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Physical performance cores, within the process's CPU affinity and its control groups' quotas.

    Every op waits for its last thread, so one that shares a core or runs on a slow one holds up the others.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    cores = _linux_cores(allowed, sysfs / "devices") or _macos_cores() or psutil.cpu_count(logical=False)
    return min([len(allowed), cores or len(allowed), *_quotas(sysfs / "fs/cgroup", membership)])


def _linux_cores(allowed: set[int], devices: Path) -> int | None:
    """How many performance cores the `allowed` CPUs belong to. If to none, their efficiency cores count."""

    def read(cpu: int, name: str) -> str:
        return (devices / f"system/cpu/cpu{cpu}" / name).read_text()

    with suppress(OSError, ValueError):  # Intel's hybrid processors list their performance cores, as in "0-7,16".
        spans = [span.split("-") for span in (devices / "cpu_core/cpus").read_text().split(",")]
        allowed = allowed & {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)} or allowed
    with suppress(OSError, ValueError):  # Arm's rate each core. Many have a middle tier that is close to the best.
        capacities = {cpu: int(read(cpu, "cpu_capacity")) for cpu in allowed}
        best = max(capacities.values())
        allowed = {cpu for cpu in allowed if capacities[cpu] >= best * 2 / 3}
    with suppress(OSError):
        return len({read(cpu, "topology/thread_siblings_list") for cpu in allowed})
    return None


def _macos_cores() -> int:
    """How many performance cores a Mac has, or 0 on any other machine."""
    count, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    if sys.platform == "darwin":
        name = b"hw.perflevel0.physicalcpu"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t(0))
    return count.value


def _quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    """The whole cores that each of the process's control groups, and of their parents, may keep busy."""
    own = ["/"]
    with suppress(OSError):
        own += [line.split(":", 2)[2] for line in membership.read_text().splitlines()]
    for group in {group.relative_to("/") for path in map(Path, own) for group in (path, *path.parents)}:
        version_1 = [cgroups / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([cgroups / group / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # No such controller, or a quota of "max".
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield max(1, quota // period)


def set_torch_threads(threads: int) -> None:
    """Set the threads of PyTorch's own operators for this thread. `torch.set_num_threads` would affect others."""
    torch.get_num_threads()  # The first call on a thread resets its count.
    with suppress(AttributeError, OSError):  # A build of PyTorch without OpenMP has one shared pool.
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(threads)
