"""What a stage is given, and what it yields."""

import math
import random
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch

from bench.gpu_check.records import Row
from bench.gpu_check.shapes import SHAPES
from lockstep import Engine
from lockstep.models.random_weights import RandomCheckpoint
from lockstep.support.errors import first_line

_Size = TypeVar("_Size")

# A stage yields this when it has loaded and compiled. It goes on once it has the machine to itself.
ALONE: Row = {}


class Unavailable(Exception):
    """The stage needs something optional that is not installed."""


@dataclass(frozen=True)
class Setting:
    device: torch.device

    @classmethod
    def on(cls, name: str) -> Self:
        device = torch.device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return cls(device)

    @property
    def rehearsal(self) -> bool:
        return self.device.type == "cpu"

    def size(self, real: _Size, tiny: _Size) -> _Size:
        return tiny if self.rehearsal else real

    def config(self, shape: str) -> dict[str, Any]:
        return SHAPES[self.size(shape, "tiny")]

    def checkpoint(self, shape: str, weights: str = "exact") -> RandomCheckpoint:
        return RandomCheckpoint(self.config(shape), self.device, weights)

    def engine(self, checkpoint: RandomCheckpoint, compile: str = "auto", **options: Any) -> Engine:
        engine = Engine.load(checkpoint, device=self.device, backend="triton", compile=compile, threads=1, **options)
        if compile == "auto" and not self.rehearsal and engine.stats()["compile"] == "eager":
            raise RuntimeError('compile="auto" fell back to eager: the log has the warning')
        return engine

    def prompt(self, length: int, seed: int = 0) -> list[int]:
        """Ids that every shape has."""
        return random.Random(seed).choices(range(self.config("judged")["vocab_size"]), k=length)

    def synchronize(self) -> None:
        if not self.rehearsal:
            torch.cuda.synchronize(self.device)


def judge(check: str, measure_error: Callable[[], float], tolerance: float) -> Row:
    """The row of one check. If it raises, it fails and the stage goes on."""
    try:
        error = measure_error()
    except Exception as cause:
        traceback.print_exc()
        return {"check": check, "passed": False, "error": None, "tolerance": tolerance, "cause": describe_error(cause)}
    finite = error if math.isfinite(error) else None  # JSON has no NaN.
    return {"check": check, "passed": error <= tolerance, "error": finite, "tolerance": tolerance}


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
