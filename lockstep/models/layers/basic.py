"""The modules that hold weights, each a thin cover on one op."""

import torch
from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.library import Backend
from lockstep.kernels.ops.adapters import Adapters
from lockstep.kernels.ops.attention import rotation
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed, join_columns
from lockstep.kernels.ops.norm import Norm, normalize
from lockstep.models.config import Rope
from lockstep.models.sharding.embedding import own_rows, sum_embeddings
from lockstep.models.sharding.ranks import sum_over_ranks


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


class Normalization(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, size: int, bias: bool, eps: float, backend: Backend) -> None:
        super().__init__()
        self.eps, self.backend = eps, backend
        self.register_buffer("weight", floats(size))
        self.register_buffer("bias", floats(size) if bias else None)

    def terms(self) -> Norm:
        return Norm(self.weight, self.bias, self.eps)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, factor: Tensor | None = None, start: int = 0, groups: int = 1
    ) -> Tensor:
        return normalize(x, self.terms(), residual, factor, start=start, groups=groups, backend=self.backend)


class Site(nn.Module):
    """A matrix that adapters can add to."""

    matrix: Matrix
    number = 0  # The decoder numbers them.

    def own(self, adapters: Adapters | None) -> Adapters | None:
        return None if adapters is None else adapters._replace(site=self.number)


class Linear(Site):
    bias: Tensor | None

    def __init__(
        self, matrix: Matrix, *, bias: bool = False, activation: str = "none", gated: bool = False,
        softcap: float = 0.0, scale: float = 1.0, precise: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.matrix, self.activation, self.gated, self.softcap = matrix, activation, gated, softcap
        self.scale, self.precise = scale, precise
        self.register_buffer("bias", floats(matrix.rows) if bias else None)

    def forward(
        self, x: Tensor, norm: Normalization | None = None, residual: Tensor | None = None, times: Tensor | None = None,
        *, adapters: Adapters | None = None,
    ) -> Tensor:  # fmt: skip
        return linear(
            x,
            self.matrix,
            norm=None if norm is None else norm.terms(),
            bias=self.bias,
            activation=self.activation,
            gated=self.gated,
            softcap=self.softcap,
            residual=residual,
            scale=self.scale,
            times=times,
            precise=self.precise,
            adapters=self.own(adapters),
        )


class SummedLinear(Linear):
    """Each rank holds some columns of this projection. The first rank alone adds the bias and the residual."""

    def __init__(self, matrix: Matrix, bias: bool, scale: float, is_first: bool) -> None:
        super().__init__(matrix, bias=bias, scale=scale)
        self.is_first = is_first

    def forward(
        self, x: Tensor, norm: Normalization | None = None, residual: Tensor | None = None, times: Tensor | None = None,
        *, adapters: Adapters | None = None,
    ) -> Tensor:  # fmt: skip
        if self.is_first:
            return sum_over_ranks(super().forward(x, norm, residual, adapters=adapters))
        return sum_over_ranks(linear(x, self.matrix, scale=self.scale, adapters=self.own(adapters)))


class JoinedLinear(nn.Module):
    """A product whose outputs differ in format. Its pieces stand side by side, or they are a gate and its value."""

    def __init__(self, pieces: list[Linear], gated: bool, backend: Backend) -> None:
        super().__init__()
        self.pieces, self.gated, self.backend = nn.ModuleList(pieces), gated, backend

    def forward(self, x: Tensor, norm: Normalization | None = None, *, adapters: Adapters | None = None) -> Tensor:
        first, *others = self.pieces
        y = first(x, norm, adapters=adapters)
        for piece in others:
            own = piece(x, norm, times=y if self.gated else None, adapters=adapters)
            y = own if self.gated else join_columns(y, own, backend=self.backend)
        return y


class Embedding(Site):
    def __init__(self, matrix: Matrix, scale: float = 1.0) -> None:
        super().__init__()
        self.matrix, self.scale = matrix, scale
        self.num_embeddings, self.embedding_dim = matrix.rows, matrix.columns

    @property
    def weight(self) -> Tensor:
        """A float32 copy of the table."""
        return embed(self.matrix, torch.arange(self.matrix.rows, device=self.matrix.data.device))

    def forward(self, ids: Tensor, residual: Tensor | None = None, *, adapters: Adapters | None = None) -> Tensor:
        if ids.ndim != 1:
            return self(ids.flatten(), residual).view(*ids.shape, self.embedding_dim)
        ids = ids if ids.dtype == torch.int64 else ids.long()
        return embed(self.matrix, ids, self.scale, residual, self.own(adapters))


class SummedEmbedding(Embedding):
    """This rank holds the rows from `first_token` on, and adds zeros for the others."""

    def __init__(self, matrix: Matrix, scale: float, first_token: int) -> None:
        super().__init__(matrix, scale)
        self.first_token = first_token

    def forward(self, ids: Tensor, residual: Tensor | None = None, *, adapters: Adapters | None = None) -> Tensor:
        first, rows = self.first_token, self.matrix.rows
        own = super().forward(own_rows(ids, first, rows), adapters=adapters)
        return sum_embeddings(own, ids, first, rows, residual)


class Rotary(nn.Module):
    frequencies: Tensor

    def __init__(self, rope: Rope, backend: Backend) -> None:
        super().__init__()
        self.rope, self.backend = rope, backend
        self.register_buffer("frequencies", floats(len(rope.frequencies)))

    def forward(self, positions: Tensor) -> Tensor:
        return rotation(positions, self.frequencies, self.rope.scale, backend=self.backend)
