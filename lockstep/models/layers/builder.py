"""How a layer declares what it needs: its weights, the axes along which they are split, and its state.

Loading, saving, updating weights, tensor parallelism and the cache all work from these declarations. None of them
knows one kind of layer from another.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix, new_matrix, rows_in_stack
from lockstep.kernels.formats.quantized import OWN_SCHEMES, SCHEMES
from lockstep.kernels.library import Backend
from lockstep.kernels.ops.adapters import Adapters
from lockstep.models.config import DecoderConfig, Rope
from lockstep.models.inputs import StepInputs
from lockstep.models.layers.basic import (
    Embedding,
    JoinedLinear,
    Linear,
    Normalization,
    SummedEmbedding,
    SummedLinear,
    floats,
)
from lockstep.models.sharding.shard import Axis, Shard
from lockstep.models.state import Group, State


@dataclass(frozen=True)
class Storage:
    """The back end that reads the weights, and the number format of each matrix."""

    backend: Backend = "reference"
    weights: str = "fp32"
    # Each is the name of a part, such as "blocks.3.down", and its format. The first expert speaks for its stack.
    exceptions: tuple[tuple[str, str], ...] = ()
    invariant: bool = True  # See `Matrix`.

    def format_of(self, name: str) -> str:
        return self._formats.get(name, self.weights)

    @cached_property
    def _formats(self) -> dict[str, str]:
        return dict(self.exceptions)


@dataclass(frozen=True)
class Part:
    """A weight as checkpoints know it, and its place in the decoder, which may fuse it with others or hold a share."""

    owner: nn.Module
    attribute: str
    rows: range  # It fills these rows of `target`.
    shape: tuple[int, ...]  # This is the shape of the whole part, with its outputs first.
    # This rank's share starts here in the whole part.
    first_row: int = 0
    first_column: int = 0

    @property
    def target(self) -> Matrix | Tensor:
        return getattr(self.owner, self.attribute)


class Context(NamedTuple):
    """What every branch is given in a forward pass."""

    inputs: StepInputs[Tensor]
    cache: Sequence[Group]
    rotations: Sequence[Tensor]  # There is one for each rope that was declared.
    mask: Tensor | None
    adapters: Adapters | None
    layer_inputs: Tensor | None = None  # It has all the blocks' per-layer embeddings, side by side.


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
    constants: list[tuple[nn.Module, str, Sequence[float]]] = field(default_factory=list)
    _places: dict[str, tuple[int, int]] = field(default_factory=dict)

    def within(self, prefix: str) -> Self:
        return replace(self, prefix=self.prefix + prefix)

    def state(self, state: State) -> tuple[int, int]:
        """Declare state. The result is its group's place in `Context.cache`, and this layer's place in the group."""
        self.states[state] += 1
        self._places[self.prefix] = list(self.states).index(state), self.states[state] - 1
        return self._places[self.prefix]

    def state_of(self, block: int) -> tuple[int, int]:
        """What `state` gave the mixer of an earlier block."""
        return self._places[f"blocks.{block}."]

    def constant(self, owner: nn.Module, attribute: str, values: Sequence[float]) -> None:
        """Declare that a buffer of `owner` holds these values, which no checkpoint stores."""
        self.constants.append((owner, attribute, values))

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

    def vector(self, owner: nn.Module, name: str, axis: Axis | None) -> None:
        """Give `owner` a float32 buffer that the part of the same name fills. Without an axis, the buffer is None."""
        owner.register_buffer(name, None if axis is None else floats(len(axis.own)))
        if axis is not None:
            self.weight(name, owner, name, axis)

    def norm(self, name: str, size: int | Axis) -> Normalization:
        axis = size if isinstance(size, Axis) else Axis.whole(size)
        norm = Normalization(len(axis.own), self.config.norm == "layer", self.config.norm_eps, self.storage.backend)
        for attribute, _ in norm.named_buffers():
            self.weight(f"{name}.{attribute}", norm, attribute, axis)
        return norm

    def plain_norm(self, size: int) -> Normalization:
        """An RMS norm without weights."""
        norm = Normalization(size, False, self.config.norm_eps, self.storage.backend)
        self.constant(norm, "weight", [1.0] * size)
        return norm

    def embedding(self, name: str, rows: int, columns: int, scale: float) -> Embedding:
        """A table with a row for each token. The ranks share out its rows."""
        tokens = self.shard.split(rows)
        table = self.matrix(name, len(tokens.own), columns)
        embedding = SummedEmbedding(table, scale, tokens.own.start) if self.shard.ranks > 1 else Embedding(table, scale)
        self.weight(f"{name}.weight", embedding, "matrix", tokens, Axis.whole(columns))
        return embedding

    def format_of(self, name: str) -> str:
        return self.storage.format_of(self.prefix + name)

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        return new_matrix(rows, columns, self.format_of(name), self.storage.backend, self.storage.invariant)

    def project(
        self, outputs: Mapping[str, Axis], inputs: Axis, *, bias: bool = False, gated: bool = False, **options: Any
    ) -> Linear:
        """One product that gives several named outputs. Gated ones alternate row by row."""
        matrix = self.matrix(next(iter(outputs)), sum(len(axis.own) for axis in outputs.values()), len(inputs.own))
        linear = Linear(matrix, bias=bias, gated=gated, **options)
        self._declare(linear, outputs, inputs)
        return linear

    def project_in(self, outputs: Mapping[str, Axis], **options: Any) -> Linear | JoinedLinear:
        """A product that reads the residual stream. If its outputs differ in format, it takes several matrices."""
        inputs, gated = Axis.whole(self.config.dim), options.get("gated", False)
        runs = [dict(run) for _, run in groupby(outputs.items(), lambda output: self.format_of(output[0]))]
        if len(runs) == 1:
            return self.project(outputs, inputs, **options)
        first = options | {"gated": False}
        others = first | {"activation": "none"} if gated else first
        pieces = [self.project(run, inputs, **(others if number else first)) for number, run in enumerate(runs)]
        return JoinedLinear(pieces, gated, self.storage.backend)

    def project_out(self, name: str, inputs: Axis, *, bias: bool = False) -> Linear:
        """The product that returns to the residual stream. It adds up the ranks' shares of `inputs`."""
        outputs, scale = {name: Axis.whole(self.config.dim)}, self.config.branch_scale
        if self.shard.ranks == 1:
            return self.project(outputs, inputs, bias=bias, scale=scale)
        linear = SummedLinear(self.matrix(name, self.config.dim, len(inputs.own)), bias, scale, self.shard.rank == 0)
        self._declare(linear, outputs, inputs)
        return linear

    def stack(
        self, count: int, outputs: Mapping[str, Axis], inputs: Axis, *, bias: bool, gated: bool = False
    ) -> Linear:
        """Make `count` products in one matrix, one below the other. Their parts have their number as a prefix."""
        name, rows = f"0.{next(iter(outputs))}", sum(len(axis.own) for axis in outputs.values())
        stride = rows_in_stack(rows, self.format_of(name), self.storage.backend)
        linear = Linear(self.matrix(name, count * stride, len(inputs.own)), bias=bias, gated=gated)
        for number in range(count):
            self.within(f"{number}.")._declare(linear, outputs, inputs, number * stride)
        return linear

    def column_unit(self, name: str) -> int:
        """Where a matrix's columns may be cut. A block of quantised ones has one scale, so it stays on one rank.

        Our own formats may be cut anywhere, since a share that begins within a block can be rounded anew.
        """
        format = self.format_of(name)
        return SCHEMES[format].unit if format in SCHEMES and format not in OWN_SCHEMES else 1

    def split_columns(self, name: str, size: int) -> Axis:
        """This rank's share of a matrix's columns, in whole blocks if there are enough of them."""
        block = scheme.unit if (scheme := SCHEMES.get(self.format_of(name))) else 1
        return self.shard.split(size, block if size >= block * self.shard.ranks else self.column_unit(name))

    def _declare(self, linear: Linear, outputs: Mapping[str, Axis], inputs: Axis, start: int = 0) -> None:
        step = 2 if linear.gated else 1
        for name, axis in outputs.items():
            rows = range(start, start + step * len(axis.own), step)
            self.weight(f"{name}.weight", linear, "matrix", axis, inputs, rows=rows)
            if linear.bias is not None:
                self.weight(f"{name}.bias", linear, "bias", axis, rows=rows)
            start = start + 1 if linear.gated else rows.stop
