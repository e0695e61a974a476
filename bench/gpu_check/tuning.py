"""Looks for quicker tiles than those in `lockstep/kernels/triton/tiles.py`. `bench.apply_tiles` enters them there.

A band's tile is compared with its neighbours, each of which differs from it in one size. The quickest takes its
place, and the band joins the end of the queue to try again from there.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from statistics import geometric_mean, median
from unittest.mock import patch

import torch
from torch import Tensor

from bench.gpu_check import workloads
from bench.gpu_check.records import Row
from bench.gpu_check.setting import ALONE, SHARED, Rerunner, Setting, describe_error
from bench.gpu_check.workloads import Work
from lockstep.engine.runner.cuda_graphs import CudaRecorder
from lockstep.kernels.triton.tiles import ANY, TILES, Tile

_MOST_ROWS = 2048  # The last band is timed up to here.
_LEAST_GAIN = 1.03  # Anything less may be noise.
_SHARE_OF_TIME = 0.7  # The stages after these get the rest.
_REPEATS = 21
_FLUSH_BYTES = 256 << 20  # Reading these empties the L2 cache, and lets the host queue the replay meanwhile.


def workloads_by_entry(setting: Setting) -> dict[str, list[Callable[[int], Work]]]:
    """What each entry of `TILES` is timed on, given a number of rows. The entries that matter most come first."""
    size = setting.size

    def products(format: str, wide: bool) -> list[Callable[[int], Work]]:
        """The feed-forward of the 8B shape, or the narrow matrices of the 0.6B one."""
        if wide:
            shapes = size([(24_576, 4096, "norm gated"), (4096, 12_288, "residual")], [(4096, 32, "norm gated")])
        else:
            shapes = size([(1024, 3072, "residual"), (2048, 1024, "norm")], [(32, 64, "residual")])
        return [lambda rows, shape=shape: workloads.product(rows, format, *shape) for shape in shapes]

    def lengths(rows: int) -> list[int]:
        return [1] * rows if rows <= 32 else [rows]

    def attention(dtype: str, queries: int, kv_heads: int, width: int) -> list[Callable[[int], Work]]:
        def make(rows: int) -> Work:
            runs = [(number, size(1000, 3), count) for number, count in enumerate(lengths(rows))]
            return workloads.attention(runs, dtype, *size((queries, kv_heads), (1, 1)), width)

        return [make]

    delta = [lambda rows: workloads.delta_network(lengths(rows), *size((16, 32, 128), (1, 1, 16)))]
    return {
        "wide 16-bit product": products("bf16", wide=True),
        "wide quantized product": products("int4", wide=True),
        "16-bit product": products("bf16", wide=False),
        "attention": attention("bf16", 32, 8, 128),
        "attention, other GPUs": attention("bf16", 32, 8, 128),
        "quantized product": products("int4", wide=False),
        "attention, preparing": attention("bf16", 32, 8, 128),
        "sample": [lambda rows: workloads.sampling(min(rows, 32), size(151_936, 300))],
        "delta memories": delta,
        "delta heads": delta,
        "convolution": [lambda rows: workloads.short_convolution(lengths(rows), size(2048, 16))],
        "norm": [partial(workloads.norm, size=size(2560, 16))],
        "float32 product": [lambda rows: workloads.product(rows, "fp32", *size((128, 2048), (16, 32)), "norm")],
        "attention, heads of 256": attention("bf16", 16, 8, 256),
        "attention, wider heads": attention("bf16", 8, 2, 512),
        "attention, float32 or masked": attention("fp32", 32, 8, 128),
    }


def tune(setting: Setting, share: str, shares: str) -> Iterator[Row]:
    """Compiling takes most of the time and one core, so several stages each take a share of the bands."""
    makers, stop = workloads_by_entry(setting), time.monotonic() + _SHARE_OF_TIME * setting.seconds_left
    bands = [_Band(setting, entry, most, own) for entry, own in makers.items() for most in TILES[entry]]
    queue = deque(bands[int(share) :: int(shares)][: setting.size(None, 1)])
    while queue and time.monotonic() < stop:
        has_improved = yield from (band := queue.popleft()).climb(stop)
        yield band.row()
        if has_improved and not setting.rehearsal:
            queue.append(band)


def neighbours(tile: Tile, has_staging: bool) -> Iterator[Tile]:
    """Those that a kernel cannot take are weeded out when they fail to compile."""
    for name, size in tile.items():
        if name != "STAGED":
            others = (size + 1, size - 1) if name == "num_stages" else (size * 2, size // 2)
            yield from (tile | {name: other} for other in others if other)
    if has_staging:
        yield tile | {"STAGED": 1 - tile.get("STAGED", 0)}


class _Band:
    """The search for one band's tile. The table itself changes only for the length of a call."""

    def __init__(self, setting: Setting, entry: str, most: int, makers: Sequence[Callable[[int], Work]]) -> None:
        self._setting, self._entry, self._most, self._makers = setting, entry, most, makers
        self._best, self._gain = TILES[entry][most], 1.0
        self._tried, self._rejected = [self._best], list[Row]()

    def row(self) -> Row:
        return {
            "entry": self._entry,
            "most_rows": None if self._most == ANY else self._most,
            "before": self._tried[0],
            "tile": self._best,
            "gain": self._gain,
            "tried": len(self._tried) - 1,
            "rejected": self._rejected[:],
        }

    def climb(self, stop: float) -> Generator[Row, None, bool]:
        """Try the neighbours, and then all of their good changes at once. The result says whether any was better."""
        calls, start = self._calls(), self._best
        if not self._is_taken_by(calls[0]):
            return False
        near = list(neighbours(start, any("STAGED" in tile for tile in TILES[self._entry].values())))
        good = yield from self._race(calls, near[: self._setting.size(None, 1)], stop)
        together = {name: size for tile in good for name, size in tile.items() if size != start.get(name)}
        yield from self._race(calls, [start | together], stop)
        return self._best != start

    def _calls(self) -> list[Callable[[], Tensor]]:
        """Each workload, with the fewest and the most rows of the band."""
        least = 1 + max((most for most in TILES[self._entry] if most < self._most), default=0)
        counts = self._setting.size({least, min(self._most, _MOST_ROWS)}, {least})
        with self._setting.device:
            return [make(rows).on("triton", self._setting.device) for make in self._makers for rows in counts]

    def _is_taken_by(self, call: Callable[[], Tensor]) -> bool:
        """Some entries are only for other GPUs. A call that does take this band's tile cannot do with an empty one."""
        try:
            self._with({}, call)
        except KeyError:
            return True
        return False

    def _race(
        self, calls: Sequence[Callable[[], Tensor]], tiles: Sequence[Tile], stop: float
    ) -> Generator[Row, None, list[Tile]]:
        """Adopt the quickest of `tiles`. The result has those that beat the best so far, from worst to best."""
        if not (tiles := [tile for tile in tiles if tile not in self._tried]):
            return []
        recorder = Rerunner() if self._setting.rehearsal else CudaRecorder()
        expected = [self._with(self._best, call) for call in calls]
        runners = [self._best]
        for tile in tiles:
            if time.monotonic() < stop and self._admits(tile, calls, expected):
                runners.append(tile)
        # A graph that returns nothing holds no memory of its own.
        graphs = [[recorder.capture(partial(self._drop, tile, call)) for call in calls] for tile in runners]
        yield ALONE
        first, *others = ([_cold_seconds(self._setting, replay) for replay in own] for own in graphs)
        yield SHARED
        gains = [geometric_mean(old / new for old, new in zip(first, own, strict=True)) for own in others]
        good = sorted((gain, number) for number, gain in enumerate(gains, 1) if gain > _LEAST_GAIN)
        if good:
            self._best, self._gain = runners[good[-1][1]], self._gain * good[-1][0]
        return [runners[number] for _, number in good]

    def _admits(self, tile: Tile, calls: Sequence[Callable[[], Tensor]], expected: Sequence[Tensor]) -> bool:
        self._tried.append(tile)
        try:
            if all(torch.equal(self._with(tile, call), own) for call, own in zip(calls, expected, strict=True)):
                return True
            cause = "its bits differ"
        except Exception as error:  # The errors of Triton's compiler share no narrower class.
            self._setting.synchronize()  # If the GPU itself has faulted, this ends the stage.
            cause = describe_error(error)
        self._rejected.append({"tile": tile, "cause": cause})
        return False

    def _with(self, tile: Tile, call: Callable[[], Tensor]) -> Tensor:
        with patch.dict(TILES[self._entry], {self._most: tile}):
            return call()

    def _drop(self, tile: Tile, call: Callable[[], Tensor]) -> Sequence[Tensor]:
        self._with(tile, call)
        return ()


def _cold_seconds(setting: Setting, replay: Callable[[], object]) -> float:
    """In a model, the other layers' weights have passed through the L2 cache since a kernel last ran."""
    if setting.rehearsal:
        started = time.perf_counter()
        replay()
        return time.perf_counter() - started
    flush = torch.zeros(_FLUSH_BYTES // 4, device=setting.device)
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
    for start, end in pairs:
        flush.sum()
        start.record()
        replay()
        end.record()
    setting.synchronize()
    return median(start.elapsed_time(end) for start, end in pairs) / 1e3
