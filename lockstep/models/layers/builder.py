"""How a layer declares what it needs: its weights, the axes along which they are split, and its state.

Loading, saving, updating weights, tensor parallelism and the cache all work from these declarations. None of them
knows one kind of layer from another.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix, new_matrix
from lockstep.kernels.formats.quantized import BITS, GROUP
from lockstep.kernels.library import Backend
from lockstep.models.config import DecoderConfig, Rope
from lockstep.models.inputs import StepInputs
from lockstep.models.layers.basic import Linear, Normalization, SummedLinear
from lockstep.models.sharding.shard import Axis, Shard
from lockstep.models.state import Group, State


@dataclass(frozen=True)
class Storage:
    """The back end that reads the weights, and the number format of each matrix."""

    backend: Backend = "reference"
    weights: str = "fp32"
    # Each is a shell pattern for the name of a part, such as "blocks.*.down", and a format. The first match counts.
    exceptions: tuple[tuple[str, str], ...] = ()

    def format_of(self, name: str) -> str:
        return next((format for pattern, format in self.exceptions if fnmatchcase(name, pattern)), self.weights)


@dataclass(frozen=True)
class Part:
    """A weight as checkpoints know it, and its place in the decoder, which may fuse it with others or hold a share."""

    owner: nn.Module
    attribute: str
    rows: range  # The rows of `target` that it fills.
    shape: tuple[int, ...]  # The shape of the whole part, with its outputs first.
    # Where this rank's share starts in the whole part.
    first_row: int = 0
    first_column: int = 0

    @property
    def target(self) -> Matrix | Tensor:
        return getattr(self.owner, self.attribute)


class Context(NamedTuple):
    """What every mixer is given in a forward pass."""

    inputs: StepInputs[Tensor]
    cache: Sequence[Group]
    rotations: Sequence[Tensor]  # There is one for each rope that was declared.
    mask: Tensor | None


@dataclass(frozen=True)
class Builder:
    """Makes a layer's modules, and takes note of them. A copy from `within` adds to the same notes."""

    config: DecoderConfig
    storage: Storage
    shard: Shard
    prefix: str = ""
    parts: dict[str, Part] = field(default_factory=dict)
    states: Counter[State] = field(default_factory=Counter)
    ropes: list[Rope] = field(default_factory=list)

    def within(self, prefix: str) -> Self:
        return replace(self, prefix=prefix)

    def state(self, state: State) -> tuple[int, int]:
        """Declare state. The result is its group's place in `Context.cache`, and this layer's place in the group."""
        self.states[state] += 1
        return list(self.states).index(state), self.states[state] - 1

    def rotation(self, rope: Rope) -> int:
        """Declare a rope. The result is its place in `Context.rotations`, which layers with the same rope share."""
        if rope not in self.ropes:
            self.ropes.append(rope)
        return self.ropes.index(rope)

    def weight(
        self, name: str, owner: nn.Module, attribute: str, outputs: Axis, *others: Axis, rows: range | None = None
    ) -> None:
        """Declare that the part `name` fills a buffer or a matrix of `owner`: all of it, or the given `rows`."""
        shape = tuple(axis.size for axis in (outputs, *others))
        rows, first_column = rows or range(len(outputs.own)), others[0].own.start if others else 0
        self.parts[self.prefix + name] = Part(owner, attribute, rows, shape, outputs.own.start, first_column)

    def norm(self, name: str, size: int) -> Normalization:
        norm = Normalization(size, self.config.norm == "layer", self.config.norm_eps, self.storage.backend)
        for attribute, _ in norm.named_buffers():
            self.weight(f"{name}.{attribute}", norm, attribute, Axis.whole(size))
        return norm

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return new_matrix(rows, columns, self.storage.format_of(self.prefix + name), self.storage.backend)

    def project_in(self, outputs: Mapping[str, Axis], *, bias: bool, gated: bool = False, **options: Any) -> Linear:
        """One product that gives several named outputs from the residual stream. Gated ones alternate row by row."""
        inputs, total = Axis.whole(self.config.dim), sum(len(axis.own) for axis in outputs.values())
        linear = Linear(self.matrix(next(iter(outputs)), total, inputs.size), bias=bias, gated=gated, **options)
        start = 0
        for number, (name, axis) in enumerate(outputs.items()):
            rows = range(number, total, 2) if gated else range(start, start + len(axis.own))
            self._declare(name, linear, axis, inputs, rows)
            start = rows.stop
        return linear

    def project_out(self, name: str, inputs: Axis, *, bias: bool) -> Linear:
        """The product that returns to the residual stream. It adds up the ranks' shares of `inputs`."""
        matrix, shard = self.matrix(name, self.config.dim, len(inputs.own)), self.shard
        linear = SummedLinear(matrix, bias, shard.rank == 0) if shard.ranks > 1 else Linear(matrix, bias=bias)
        self._declare(name, linear, Axis.whole(self.config.dim), inputs, range(self.config.dim))
        return linear

    def column_unit(self, name: str) -> int:
        """Where a matrix's columns may be cut. A group of quantised ones has one scale, so it stays on one rank."""
        return GROUP if self.storage.format_of(self.prefix + name) in BITS else 1

    def _declare(self, name: str, linear: Linear, outputs: Axis, inputs: Axis, rows: range) -> None:
        self.weight(f"{name}.weight", linear, "matrix", outputs, inputs, rows=rows)
        if linear.bias is not None:
            self.weight(f"{name}.bias", linear, "bias", outputs, rows=rows)
