"""The modules that hold weights. They start on the meta device; `models.loading` gives them memory and values."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.library import Backend
from lockstep.kernels.ops.attention import rotation
from lockstep.kernels.ops.linear import linear
from lockstep.kernels.ops.lookup import embed
from lockstep.kernels.ops.norm import Norm, normalize
from lockstep.models.config import DecoderConfig, Rope


@dataclass(frozen=True)
class Storage:
    """The back end that reads the weights, and the number format of each kind of matrix."""

    backend: Backend
    blocks: str
    vocabulary: str  # The token embedding and the output layer.
    positions: str


def _vector(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device="meta")


class Normalization(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, size: int, config: DecoderConfig, backend: Backend) -> None:
        super().__init__()
        self.eps, self.backend = config.norm_eps, backend
        self.register_buffer("weight", _vector(size))
        self.register_buffer("bias", _vector(size) if config.norm == "layer" else None)

    def terms(self) -> Norm:
        return Norm(self.weight, self.bias, self.eps)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return normalize(x, self.terms(), residual, backend=self.backend)


class Linear(nn.Module):
    bias: Tensor | None

    def __init__(
        self,
        matrix: Matrix,
        *,
        bias: bool = False,
        activation: str = "none",
        gated: bool = False,
        softcap: float = 0.0,
        precise: bool = False,
    ) -> None:
        super().__init__()
        self.matrix, self.activation, self.gated, self.softcap = matrix, activation, gated, softcap
        self.precise = precise
        self.register_buffer("bias", _vector(matrix.rows) if bias else None)

    def forward(self, x: Tensor, norm: Normalization | None = None, residual: Tensor | None = None) -> Tensor:
        return linear(
            x,
            self.matrix,
            norm=None if norm is None else norm.terms(),
            bias=self.bias,
            activation=self.activation,
            gated=self.gated,
            softcap=self.softcap,
            residual=residual,
            precise=self.precise,
        )


class Embedding(nn.Module):
    def __init__(self, matrix: Matrix, scale: float = 1.0) -> None:
        super().__init__()
        self.matrix, self.scale = matrix, scale
        self.num_embeddings, self.embedding_dim = matrix.rows, matrix.columns

    @property
    def weight(self) -> Tensor:
        """A float32 copy of the table."""
        return embed(self.matrix, torch.arange(self.matrix.rows, device=self.matrix.data.device))

    def forward(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        if ids.ndim != 1:
            return self(ids.flatten(), residual).view(*ids.shape, self.embedding_dim)
        return embed(self.matrix, ids.long(), self.scale, residual)


class Rotary(nn.Module):
    frequencies: Tensor

    def __init__(self, rope: Rope, backend: Backend) -> None:
        super().__init__()
        self.rope, self.backend = rope, backend
        self.register_buffer("frequencies", _vector(len(rope.frequencies)))

    def forward(self, positions: Tensor) -> Tensor:
        return rotation(positions, self.frequencies, self.rope.scale, backend=self.backend)
