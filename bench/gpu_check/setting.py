"""What a stage is given, and what it yields."""

import math
import random
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor

from bench.gpu_check.records import Row
from bench.gpu_check.shapes import SHAPES, TINY
from lockstep import Engine
from lockstep.engine.runner.cuda_graphs import Replay
from lockstep.models.random_weights import RandomCheckpoint
from lockstep.support.errors import first_line

_Size = TypeVar("_Size")

# A stage yields this when it has loaded and compiled. It goes on once it has the machine to itself.
ALONE: Row = {}
SHARED: Row = {}  # A stage that has more to compile yields this, which lets the others go on.


class Unavailable(Exception):
    """The stage needs something optional that is not installed."""


@dataclass(frozen=True)
class Setting:
    device: torch.device
    deadline: float = math.inf  # The whole check stops when `time.monotonic` reaches this.

    @classmethod
    def on(cls, name: str, deadline: float) -> Self:
        device = torch.device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return cls(device, deadline)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def rehearsal(self) -> bool:
        return self.device.type == "cpu"

    def size(self, real: _Size, tiny: _Size) -> _Size:
        return tiny if self.rehearsal else real

    def config(self, shape: str) -> dict[str, Any]:
        return self.size(SHAPES[shape], TINY.get(shape, TINY["dense"]))

    def checkpoint(self, shape: str, weights: str = "exact") -> RandomCheckpoint:
        return RandomCheckpoint(self.config(shape), self.device, weights)

    def engine(self, checkpoint: RandomCheckpoint, compile: str | None = None, **options: Any) -> Engine:
        """The usual mode is the one that "auto" takes, but by name, so that it cannot fall back."""
        mode = compile or self.size("replay", "eager")
        return Engine.load(checkpoint, device=self.device, backend="triton", compile=mode, threads=1, **options)

    def pretending(self) -> ExitStack:
        """In a rehearsal, an engine that is loaded inside this can take `compile="replay"`."""
        stack = ExitStack()
        if self.rehearsal:
            stack.enter_context(patch("lockstep.kernels.backends.launches_on_gpu", return_value=True))
            stack.enter_context(patch("lockstep.engine.runner.modes.CudaRecorder", Rerunner))
        return stack

    def prompt(self, length: int, seed: int = 0) -> list[int]:
        """Ids that every shape has."""
        return random.Random(seed).choices(range(self.config("dense")["vocab_size"]), k=length)

    def synchronize(self) -> None:
        if not self.rehearsal:
            torch.cuda.synchronize(self.device)


class Rerunner:
    """Stands in for CUDA graphs in a rehearsal."""

    def capture(self, run: Replay) -> Replay:
        return run

    def fetch(self, tensors: Sequence[Tensor]) -> Replay:
        return lambda: tensors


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
