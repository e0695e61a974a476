"""Time and memory, on a CPU or a GPU."""

import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import torch


class Stopwatch:
    """Starts when made. On a GPU its marks are CUDA events, so marking never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._marks.append(perf_counter())

    def laps(self) -> list[float]:
        """The seconds from each mark to the next."""
        if self._device.type != "cuda":
            return [end - start for start, end in pairwise(self._marks)]
        self._marks[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._marks)]


def time_calls(work: Callable[[], object], device: torch.device, repeats: int) -> list[float]:
    stopwatch = Stopwatch(device)
    for _ in range(repeats):
        work()
        stopwatch.mark()
    return stopwatch.laps()


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 10) -> float:
    return min(time_calls(work, device, repeats))


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: resident ones on a CPU, reserved ones on a GPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if peak := _system_field("/proc/self/status", "VmHWM"):  # Linux's `ru_maxrss` starts from the parent's.
        return int(peak.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def processor_name() -> str:
    return _system_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def _system_field(file: str, name: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{name}\s*:\s*(.+)$", Path(file).read_text(), re.MULTILINE):
            return match[1]
    return None
