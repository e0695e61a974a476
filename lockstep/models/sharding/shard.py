"""One rank's share of a model, which is split as Megatron-LM does it (Shoeybi et al. 2019)."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from lockstep.support.sizes import divide_up


class SplitError(ValueError):
    """A layer cannot be split over this number of ranks. The message names what does not divide."""


class Axis(NamedTuple):
    """One dimension of a weight: its size in the whole model, and the part of it that this rank holds."""

    size: int
    own: range

    @classmethod
    def whole(cls, size: int) -> Self:
        return cls(size, range(size))


@dataclass(frozen=True)
class Shard:
    """One rank's share of a model. The default is the whole model."""

    rank: int = 0
    ranks: int = 1

    def split(self, size: int, unit: int = 1) -> Axis:
        """This rank's share of `size` items, as even as cuts at multiples of `unit` allow."""
        if self.ranks > max(1, size // unit):
            raise SplitError(f"a width of {size}")
        start, stop = (divide_up(size, unit) * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return Axis(size, range(start, min(stop, size)))


WHOLE = Shard()
