"""Time and memory, on a CPU or a GPU."""

import platform
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from threading import Barrier
from time import perf_counter
from typing import Any

import psutil
import torch

from lockstep.apps.bench.internals import CudaRecorder

_CALLS_IN_A_GRAPH = 10  # So that starting a replay, which takes microseconds, hardly counts.


def time_calls(work: Callable[[], Any], device: torch.device, repeats: int) -> list[float]:
    """The seconds that a call takes, `repeats` times over.

    On a GPU the calls are replayed from a CUDA graph, as in decoding. Launching them from Python would take longer
    than running them.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            return _time_replays(work, repeats)
    times = [perf_counter()]
    for _ in range(repeats):
        work()
        times.append(perf_counter())
    return [end - start for start, end in pairwise(times)]


def _time_replays(work: Callable[[], Any], repeats: int) -> list[float]:
    replay = CudaRecorder().capture(lambda: [work() for _ in range(_CALLS_IN_A_GRAPH)])
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:  # The first replay, which uploads the graph, is not timed.
        replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 / _CALLS_IN_A_GRAPH for start, end in pairwise(events)]


def best_seconds(work: Callable[[], Any], device: torch.device, repeats: int = 10) -> float:
    return min(time_calls(work, device, repeats))


def sustained_rate(works: Sequence[Callable[[], int]], seconds: float) -> float:
    """Repeat each work on a thread of its own, at least once and for `seconds`. The rate is of what they return."""
    starts: list[float] = []
    ready = Barrier(len(works), lambda: starts.append(perf_counter()))

    def repeat(work: Callable[[], int]) -> tuple[int, float]:
        ready.wait()
        amount = work()
        while (elapsed := perf_counter() - starts[0]) < seconds:
            amount += work()
        return amount, elapsed

    with ThreadPoolExecutor(len(works)) as pool:
        amounts, times = zip(*pool.map(repeat, works), strict=True)
    return sum(amounts) / max(times)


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
    """The CPU's name, family and model. A virtual machine gives several generations one name, such as "AMD EPYC"."""
    name = _system_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    fields = ("cpu family", "model", "CPU implementer", "CPU part")
    details = [f"{field.split()[-1]} {value}" for field in fields if (value := _system_field("/proc/cpuinfo", field))]
    return f"{name} ({', '.join(details)})" if details else name


def _system_field(file: str, name: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{name}\s*:\s*(.+)$", Path(file).read_text(), re.MULTILINE):
            return match[1]
    return None
