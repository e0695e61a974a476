"""Runs passes through a step function."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.engine.parallel.logits import SplitLogits
from lockstep.engine.runner.graph import PLAIN_OUTPUTS, StepFunction
from lockstep.engine.runner.inputs import Buffers, Pass, Size


class Outputs(NamedTuple):
    """What a step gives for the wanted tokens; see `kernels.sample.Draw`."""

    tokens: list[int]
    logprobs: list[list[float]]
    summary: Tensor
    logits: Tensor | SplitLogits
    states: Tensor | None = None  # [inspected, layers + 1, dim]


class Run(Protocol):
    def __call__(self, work: Pass) -> Outputs: ...


class Runner:
    def __init__(self, step: StepFunction, device: torch.device) -> None:
        self._step = step
        self._buffers: Callable[[Size], Buffers] = lru_cache(maxsize=32)(partial(Buffers, device=device))

    def __call__(self, work: Pass) -> Outputs:
        buffers = self._buffers(work.size)
        buffers.load(work)
        results: Sequence[Tensor] = self._step(*buffers.tensors)
        tokens, logprobs, summary, logits = results[:PLAIN_OUTPUTS]
        states = torch.stack(list(results[PLAIN_OUTPUTS:]), dim=1) if work.inspected else None
        return Outputs(tokens.tolist(), logprobs.tolist(), summary, logits, states)
