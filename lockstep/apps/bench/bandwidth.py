"""How fast memory can be read, which bounds decoding."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from lockstep import BuildError
from lockstep.apps.bench.internals import build_library
from lockstep.apps.bench.meters import best_seconds

SIZE = 1 << 30  # This is far more than a processor's caches hold.
LINE = 64
STREAMS = (1, 2, 4, 8, 12)
LINES_AHEAD = (0, 8, 16, 32)


def read_bandwidth(device: torch.device, threads: int, size: int = SIZE) -> float:
    """Bytes a second: the best of several ways to read `size` bytes."""
    if device.type == "cpu":
        with suppress(BuildError):  # Without a compiler, PyTorch's own loops are all that there is.
            return _native_bandwidth(threads, size)
    values = torch.ones(size // 4, device=device)
    return size / min(best_seconds(read, device) for read in (values.sum, values.amax))


def _native_bandwidth(threads: int, size: int) -> float:
    read_lines = ctypes.CDLL(str(build_library(Path(__file__).with_name("read_loops.cpp")))).read_lines
    read_lines.argtypes, read_lines.restype = [ctypes.c_void_p, *[ctypes.c_size_t] * 3], ctypes.c_uint64
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only Linux has huge pages on request.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    shares = np.array_split(np.frombuffer(mapping, np.uint64).reshape(-1, LINE // 8), threads)

    def read(streams: int, length: int, ahead: int) -> None:
        sums = pool.map(lambda share: read_lines(share.ctypes.data, streams, length, ahead), shares)
        if sum(sums) != threads * streams * length * LINE // 8:
            raise RuntimeError("a read loop skipped memory")

    rates = []
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda share: share.fill(1), shares))  # Unwritten pages are all one page of zeros.
        for streams, ahead in product(STREAMS, LINES_AHEAD):
            length = (len(shares[-1]) // streams - 38) | 1  # Streams a power of two apart would share cache sets.
            seconds = best_seconds(partial(read, streams, length, ahead), torch.device("cpu"), repeats=2)
            rates.append(threads * streams * length * LINE / seconds)
    return max(rates)
