"""How fast memory can be read, which bounds decoding."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch

from lockstep import BuildError
from lockstep.apps.bench.internals import build_library
from lockstep.apps.bench.meters import best_seconds, sustained_rate

SIZE = 1 << 30  # This is far more than a processor's caches hold.
LINE = 64
STREAMS = (1, 2, 4, 8, 12)
LINES_AHEAD = (0, 8, 16, 32)


def read_bandwidth(device: torch.device, threads: int, size: int = SIZE) -> float:
    """Bytes a second, in the best of several ways to read `size` bytes."""
    if device.type == "cpu":
        with suppress(BuildError):  # Without a compiler, PyTorch's own loops are all that there is.
            return Reader(threads, size).rate(seconds=0.5)
    values = torch.ones(size // 4, device=device)
    return size / min(best_seconds(read, device) for read in (values.sum, values.amax))


class Reader:
    """Some memory, and the native loop that reads it fastest on `threads` threads."""

    def __init__(self, threads: int, size: int = SIZE) -> None:
        self._read_lines = ctypes.CDLL(str(build_library(Path(__file__).with_name("read_loops.cpp")))).read_lines
        self._read_lines.argtypes, self._read_lines.restype = [ctypes.c_void_p, *[ctypes.c_size_t] * 3], ctypes.c_uint64
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # Only Linux has huge pages on request.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._shares = np.array_split(np.frombuffer(mapping, np.uint64).reshape(-1, LINE // 8), threads)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda share: share.fill(1), self._shares))  # Unwritten pages are all one page of zeros.
        # The loops take turns, so that a good moment of the machine does not pass for a good loop.
        loops = list(product(STREAMS, LINES_AHEAD))
        rounds = [{loop: self._rate(*loop, seconds=0) for loop in loops} for _ in range(3)]
        self._best = max(loops, key=lambda loop: median(rates[loop] for rates in rounds))

    def rate(self, seconds: float) -> float:
        """Bytes a second, kept up for `seconds`."""
        return self._rate(*self._best, seconds=seconds)

    def _rate(self, streams: int, ahead: int, *, seconds: float) -> float:
        return sustained_rate([partial(self._read, share, streams, ahead) for share in self._shares], seconds)

    def _read(self, share: np.ndarray, streams: int, ahead: int) -> int:
        length = (len(share) // streams - 38) | 1  # Streams a power of two apart would share cache sets.
        if self._read_lines(share.ctypes.data, streams, length, ahead) != streams * length * LINE // 8:
            raise RuntimeError("a read loop skipped memory")
        return streams * length * LINE
