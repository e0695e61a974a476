"""A step's inputs: put together as lists on the host, then copied into tensors that stay where they are."""

from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple, Self

import numpy
import torch

from lockstep.support.sizes import round_up

_LISTS = ("ids", "positions", "second_positions", "places", "wanted", "inspected", "settings", "counters")
_lists_of = attrgetter(*_LISTS)


class Size(NamedTuple):
    tokens: int
    wanted: int
    inspected: int


@dataclass(slots=True)
class Pass:
    """The fields of a `Batch` and the sampler's settings and counters, each as a flat list."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    second_positions: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)
    inspected: list[int] = field(default_factory=list)
    settings: list[float] = field(default_factory=list)
    counters: list[int] = field(default_factory=list)
    # Every row is likely to be fed its sampled token next, at the following position.
    continues: bool = field(default=True, compare=False)

    @classmethod
    def filler(cls, size: Size) -> Self:
        """A pass that leaves the cache alone."""
        tokens, wanted, inspected = size
        return cls(
            [0] * tokens, [0] * tokens, [0] * tokens, [-1, 0, 0] * tokens, [0] * wanted, [0] * inspected,
            [0.0, 1.0, 0.0] * wanted, [0, 0, 0] * wanted, continues=False,
        )  # fmt: skip

    @property
    def size(self) -> Size:
        return Size(len(self.ids), len(self.wanted), len(self.inspected))

    def padded(self, size: Size) -> Self:
        filler = self.filler(Size(*(total - own for total, own in zip(size, self.size, strict=True))))
        return replace(self, **{name: getattr(self, name) + getattr(filler, name) for name in _LISTS})

    def following(self, ids: list[int]) -> Self:
        """The next pass of rows that all continue with `ids`."""
        return replace(
            self,
            ids=ids,
            positions=[position + 1 for position in self.positions],
            places=[value + (column % 3 > 0) for column, value in enumerate(self.places)],
            counters=[value + (column % 3 == 2) for column, value in enumerate(self.counters)],
        )


class Buffers:
    """The input tensors for passes of one size. They lie in one block, so a GPU gets them in one copy."""

    def __init__(self, size: Size, device: torch.device) -> None:
        tokens, wanted, inspected = size
        shapes = [(tokens,)] * 3 + [(tokens, 3), (wanted,), (inspected,), (wanted, 3), (wanted, 3)]
        dtypes = [torch.int64] * 6 + [torch.float32, torch.int64]
        lengths = [int(numpy.prod(shape)) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        starts = numpy.cumsum([0] + [round_up(length, 64) for length in lengths]).tolist()
        self._host = torch.zeros(starts[-1], dtype=torch.uint8, device="cpu")
        self._device = self._host.to(device)

        def fields(block: torch.Tensor) -> list[torch.Tensor]:
            spans = zip(starts, lengths, dtypes, strict=False)
            return [block[start : start + length].view(dtype) for start, length, dtype in spans]

        self._arrays = [tensor.numpy() for tensor in fields(self._host)]
        self.tensors = [flat.view(shape).detach() for flat, shape in zip(fields(self._device), shapes, strict=True)]

    def load(self, work: Pass) -> None:
        for array, values in zip(self._arrays, _lists_of(work), strict=True):
            array[:] = values
        if self._device is not self._host:
            # A pinned copy of its own lets the host refill the block while this one is still in the queue.
            self._device.copy_(self._host.pin_memory(), non_blocking=True)
