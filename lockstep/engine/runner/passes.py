"""A pass is one run of the step. Its inputs are collected as lists, and copied into tensors at fixed addresses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from lockstep.engine.cache.layout import CAUSAL, Layout
from lockstep.engine.runner.rows import Logits, Rows
from lockstep.engine.runner.step import PLAIN_OUTPUTS, StepFunction
from lockstep.kernels.ops.adapters import NO_ADAPTER
from lockstep.kernels.ops.sample import Sampling
from lockstep.models.inputs import FIELDS, Size, StepInputs
from lockstep.support.sizes import round_up


class Carried(NamedTuple):
    """Says that a pass starts with tokens which an earlier one has sampled, and which the host has not seen yet."""

    tokens: Tensor  # Those of the earlier pass, on the device.
    leading: int  # So many of the pass's ids are not tokens, but indices into `tokens`.


@dataclass(slots=True)
class Pass:
    inputs: StepInputs[list] = field(default_factory=lambda: StepInputs._make([[] for _ in FIELDS]))
    carried: Carried | None = field(default=None, repr=False)  # To print it would be to wait for the device.

    @classmethod
    def filler(cls, size: Size) -> Self:
        """A pass that leaves the cache alone."""
        return cls(StepInputs._make(list(own.filler) * getattr(size, own.rows) for own in FIELDS))

    @property
    def size(self) -> Size:
        inputs = self.inputs
        return Size(len(inputs.ids), len(inputs.logit_rows), len(inputs.state_rows), len(inputs.adapted))

    def add_tokens(
        self,
        ids: list[int],
        table: int,
        start: int,
        handovers: list[int],
        layout: Layout = CAUSAL,
        slot: int = NO_ADAPTER,
    ) -> None:
        """Add a run of one sequence's tokens, of which the first has the index `start`. `slot` is its adapter's."""
        inputs, indices = self.inputs, range(start, start + len(ids))
        inputs.ids.extend(ids)
        inputs.positions.extend(indices if layout is CAUSAL else map(layout.position, indices))
        inputs.second_positions.extend([0] * len(ids) if layout is CAUSAL else map(layout.second_position, indices))
        for index in indices:
            inputs.places.extend((table, index, index + 1 if layout is CAUSAL else layout.end(index)))
        inputs.handovers.extend(handovers)
        inputs.adapters.extend([slot] * len(ids))
        if slot != NO_ADAPTER:
            inputs.adapted[:] = FIELDS.adapted.filler

    def add_rows(self, logit_rows: int, state_rows: int, sampling: Sampling, length: int) -> None:
        """Ask for outputs of the last tokens that were added. With those, their sequence has `length` tokens."""
        inputs, total = self.inputs, len(self.inputs.ids)
        inputs.logit_rows.extend(range(total - logit_rows, total))
        inputs.logit_adapters.extend(inputs.adapters[total - logit_rows :])
        inputs.state_rows.extend(range(total - state_rows, total))
        for position in range(length - logit_rows + 1, length + 1):
            inputs.settings.extend(sampling.settings)
            inputs.counters.extend(sampling.counters(position))

    def sampling(self, row: int) -> tuple[Sampling, int]:
        """The sampler's arguments for one of the logit rows, and the position that it samples."""
        top_k, seed, position = self.inputs.counters[3 * row : 3 * row + 3]
        return Sampling._make([*self.inputs.settings[3 * row : 3 * row + 3], top_k, seed]), position

    def padded(self, size: Size) -> Self:
        filler = self.filler(Size(*(total - own for total, own in zip(size, self.size, strict=True))))
        return replace(self, inputs=StepInputs._make(map(list.__add__, self.inputs, filler.inputs)))


class Buffers:
    """The input tensors for passes of one size. They lie in one piece of memory, so a GPU gets them in one copy."""

    def __init__(self, size: Size, device: torch.device) -> None:
        lengths = [math.prod(own.shape(size)) * own.dtype.itemsize for own in FIELDS]
        *starts, total = accumulate((round_up(length, 64) for length in lengths), initial=0)
        self._host = torch.zeros(total, dtype=torch.uint8, device="cpu")
        self._device = self._host.to(device)

        def split(memory: Tensor) -> list[Tensor]:
            spans = zip(starts, lengths, FIELDS, strict=True)
            return [memory[start : start + length].view(own.dtype) for start, length, own in spans]

        self._arrays = [flat.numpy() for flat in split(self._host)]
        self.tensors: StepInputs[Tensor] = StepInputs._make(
            flat.view(own.shape(size)).detach() for flat, own in zip(split(self._device), FIELDS, strict=True)
        )

    def load(self, work: Pass) -> None:
        for array, values in zip(self._arrays, work.inputs, strict=True):
            array[:] = values
        if self._device is not self._host:
            # A pinned copy of its own lets the host refill the memory while this one is still in the queue.
            self._device.copy_(self._host.pin_memory(), non_blocking=True)
        if work.carried:
            tokens, leading = work.carried
            ids, in_order = self.tensors.ids[:leading], work.inputs.ids[:leading] == list(range(leading))
            ids.copy_(tokens[:leading] if in_order else tokens.index_select(0, ids))


class Run(Protocol):
    def __call__(self, work: Pass) -> Rows:
        """Run a pass, or only queue it and return `QueuedRows`."""


class Runner:
    """Runs passes through a step function."""

    def __init__(self, step: StepFunction, device: torch.device) -> None:
        self._step = step
        self._buffers: Callable[[Size], Buffers] = lru_cache(maxsize=32)(partial(Buffers, device=device))

    def __call__(self, work: Pass) -> Rows:
        buffers = self._buffers(work.size)
        buffers.load(work)
        results: Sequence[Tensor] = self._step(*buffers.tensors)
        tokens, logprobs, summary, logits = results[:PLAIN_OUTPUTS]
        hidden = torch.stack(list(results[PLAIN_OUTPUTS:]), dim=1) if work.inputs.state_rows else None
        return Rows(tokens.tolist(), logprobs.tolist(), Logits(logits, summary), hidden)
