"""Looks tokens up in a table whose rows are split over ranks. These are operators, so that a replay can hold them."""

import torch
from torch import Tensor

from lockstep.kernels.library import declare, library
from lockstep.models.sharding.ranks import Ranks


def own_rows(ids: Tensor, first_token: int, rows: int) -> Tensor:
    """Each token's row in this rank's part of the table. Some row stands in for a token that another rank holds."""
    return torch.ops.lockstep.own_rows.default(ids, first_token, rows)


def sum_embeddings(own: Tensor, ids: Tensor, first_token: int, rows: int, residual: Tensor | None) -> Tensor:
    """Each token's embedding from the rank that holds it, plus `residual`. `own` has the rows of `own_rows`."""
    return torch.ops.lockstep.sum_embeddings.default(own, ids, first_token, rows, residual)


def _own_rows(ids: Tensor, first_token: int, rows: int) -> Tensor:
    return (ids - first_token).clamp(0, rows - 1)


def _sum_embeddings(own: Tensor, ids: Tensor, first_token: int, rows: int, residual: Tensor | None) -> Tensor:
    elsewhere = (ids < first_token) | (ids >= first_token + rows)
    x = Ranks.current().sum(own.masked_fill(elsewhere[..., None], 0))
    return x if residual is None else residual + x


@declare("own_rows(Tensor ids, int first_token, int rows) -> Tensor")
@declare("sum_embeddings(Tensor own, Tensor ids, int first_token, int rows, Tensor? residual) -> Tensor")
def _shape_of_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


library.impl("own_rows", _own_rows, "CompositeExplicitAutograd")
library.impl("sum_embeddings", _sum_embeddings, "CompositeExplicitAutograd")
