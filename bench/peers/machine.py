"""The machine itself, as a side: the limits that no engine can pass. Each rate is kept up for the given seconds."""

import ctypes
from functools import cached_property
from pathlib import Path

from lockstep.apps.bench.bandwidth import Reader
from lockstep.apps.bench.internals import build_library
from lockstep.apps.bench.meters import sustained_rate
from lockstep.kernels.cpu.isas import GENERIC
from lockstep.kernels.cpu.loading import allowed_isas

STEPS = 1 << 19  # A call then takes milliseconds, and float32 still counts its products exactly.
PRODUCTS_IN_A_LANE = {"float32": 1, "int8": 4}


class Machine:
    def __init__(self, threads: int) -> None:
        self.threads, self.isa = threads, allowed_isas()[0]

    def instruction_set(self) -> str:
        return self.isa.name.upper()

    def rate(self, limit: str, seconds: float) -> float:
        """Bytes a second for "read", and multiply-adds a second for "float32" and "int8"."""
        if limit == "read":
            return self._reader.rate(seconds)
        loop = getattr(self._peak_loops, f"{limit}_products")
        loop.restype = ctypes.c_uint64
        expected = STEPS * self._peak_loops.lanes_in_a_step() * PRODUCTS_IN_A_LANE[limit]

        def multiply() -> int:
            if (count := loop(STEPS)) != expected:
                raise RuntimeError(f"the {limit} loop took {count} products, not {expected}")
            return count

        return sustained_rate([multiply] * self.threads, seconds)

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.threads)

    @cached_property
    def _peak_loops(self) -> ctypes.CDLL:
        if self.isa is GENERIC:
            raise ValueError("the generic kernels use no particular instructions, so they have no peak rate")
        return ctypes.CDLL(str(build_library(Path(__file__).with_name("peak_loops.cpp"), self.isa.flags)))
