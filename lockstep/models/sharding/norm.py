"""An RMS norm over columns that are split over ranks. It is an operator, so that a replay can hold it."""

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.kernels.library import declare, library
from lockstep.kernels.ops.norm import Norm
from lockstep.models.sharding.ranks import Ranks


def normalize_over_ranks(x: Tensor, norm: Norm, start: int) -> Tensor:
    """Normalise the columns of `x` that `norm` covers from `start` on. Each rank has equally many of them."""
    return torch.ops.lockstep.normalize_over_ranks.default(x, norm.weight, norm.eps, start)


def _normalize(x: Tensor, weight: Tensor, eps: float, start: int) -> Tensor:
    ranks, y = Ranks.current(), x.clone(memory_format=torch.contiguous_format)
    own = y[:, start : start + len(weight)]
    squares = own.double().square()
    # A running sum has one order on a CPU, whatever the number of rows is. On a GPU its order follows the shape.
    squares = ranks.sum(squares.cumsum(dim=1)[:, -1:] if x.is_cpu else _sum_by_halves(squares))
    own.div_((squares / (len(weight) * ranks.size) + eps).sqrt().float()).mul_(weight)
    return y


def _sum_by_halves(x: Tensor) -> Tensor:
    """The sums of the rows, as a column. Only elementwise additions are used, so the order is the same everywhere."""
    x = functional.pad(x, (0, (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]))
    while x.shape[1] > 1:
        x = torch.add(*x.chunk(2, dim=1))
    return x


@declare("normalize_over_ranks(Tensor x, Tensor weight, float eps, int start) -> Tensor")
def _norm_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


library.impl("normalize_over_ranks", _normalize, "CompositeExplicitAutograd")
