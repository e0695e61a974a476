"""Splits a decoder over ranks, as Megatron-LM does (Shoeybi et al. 2019).

A rank's decoder is an ordinary one with fewer heads and a narrower feed-forward network. Only the modules whose
outputs are partial sums, and those that hold the vocabulary, are swapped.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from lockstep.kernels.formats.matrix import Matrix
from lockstep.kernels.formats.quantized import BITS, GROUP
from lockstep.kernels.ops.linear import linear
from lockstep.models.config import DecoderConfig
from lockstep.models.decoder import Block, TransformerDecoder
from lockstep.models.layers import Embedding, Linear, Normalization, Storage
from lockstep.models.parts import Part, find_parts
from lockstep.models.sharding.ranks import Ranks, sum_over_ranks
from lockstep.support.sizes import round_up


@dataclass(frozen=True)
class Shard:
    rank: int
    ranks: int

    def of(self, size: int, unit: int = 1) -> range:
        """This rank's share of `size` items, as even as cuts at multiples of `unit` allow."""
        units = round_up(size, unit) // unit
        start, stop = (units * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, size))


class SummedLinear(Linear):
    """Holds some columns of a projection. The first rank alone adds the bias and the residual."""

    def __init__(self, own: Linear, shard: Shard) -> None:
        super().__init__(own.matrix, bias=own.bias is not None)
        self.first = shard.rank == 0

    def forward(self, x: Tensor, norm: Normalization | None = None, residual: Tensor | None = None) -> Tensor:
        return sum_over_ranks(super().forward(x, norm, residual) if self.first else linear(x, self.matrix))


class SummedEmbedding(Embedding):
    """Holds the rows from `first_token` on, and gives zeros for the others."""

    def __init__(self, matrix: Matrix, scale: float, first_token: int) -> None:
        super().__init__(matrix, scale)
        self.first_token = first_token

    def forward(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = ids - self.first_token
        held = rows.clamp(0, self.matrix.rows - 1)
        x = sum_over_ranks(super().forward(held).masked_fill((held != rows)[..., None], 0))
        return x if residual is None else residual + x


def shard_config(config: DecoderConfig, storage: Storage, shard: Shard) -> DecoderConfig:
    """The shape of one rank's blocks. The vocabulary keeps its size, since token ids do not change."""
    unit = _column_unit(storage)

    def works(ranks: int) -> bool:
        divides = config.heads % ranks == config.kv_heads % ranks == 0
        aligned = config.heads * config.head_dim % (ranks * unit) == 0
        return ranks == 1 or (divides and aligned and ranks <= min(config.hidden_dim // unit, config.vocab_size))

    if not works(shard.ranks):
        grouped = f" in {storage.blocks} groups of {unit} columns" if unit > 1 else ""
        sizes = ", ".join(str(ranks) for ranks in range(1, config.kv_heads + 1) if works(ranks))
        raise ValueError(
            f"{config.heads} heads and {config.kv_heads} key-value heads{grouped} cannot be split over "
            f"{shard.ranks} ranks: the sizes that work are {sizes}"
        )
    return replace(
        config,
        heads=config.heads // shard.ranks,
        kv_heads=config.kv_heads // shard.ranks,
        hidden_dim=len(shard.of(config.hidden_dim, unit)),
    )


def apply_shard(model: TransformerDecoder, shard: Shard) -> None:
    """Make a decoder built from `shard_config`, still without memory, work with the other ranks.

    Its logits are then those of `shard.of(vocab_size)` alone. Its hidden states are whole.
    """
    config, storage = model._config, model._storage
    tokens = shard.of(config.vocab_size)
    table, head = (Matrix(len(tokens), config.dim, storage.vocabulary, storage.backend) for _ in range(2))
    model.tok_embeddings = SummedEmbedding(table, config.embedding_scale, tokens.start)
    model._head.matrix = table if config.tied else head
    for block in model._blocks:
        assert isinstance(block, Block)
        block.attention_output = SummedLinear(block.attention_output, shard)
        block.down = SummedLinear(block.down, shard)


def shard_parts(model: TransformerDecoder, whole: DecoderConfig, shard: Shard) -> dict[str, Part]:
    """The parts of a rank's decoder, each with its place in the `whole` model's."""
    queries, keys = (shard.of(heads).start * whole.head_dim for heads in (whole.heads, whole.kv_heads))
    hidden, tokens = shard.of(whole.hidden_dim, _column_unit(model._storage)).start, shard.of(whole.vocab_size).start
    rows = {
        "embedding": tokens, "head": tokens, "query": queries, "key": keys, "value": keys, "gate": hidden, "up": hidden,
    }  # fmt: skip
    columns = {"attention_output": queries, "down": hidden}
    whole_parts = find_parts(TransformerDecoder(whole, model._storage))

    def place(name: str, part: Part) -> Part:
        kind, shape = name.split(".")[-2], whole_parts[name].shape
        return replace(part, shape=shape, first_row=rows.get(kind, 0), first_column=columns.get(kind, 0))

    return {name: place(name, part) for name, part in find_parts(model).items()}


def join_shards(model: TransformerDecoder, x: Tensor, dim: int) -> Tensor:
    """All of `x`, whose `dim` runs over the heads or the tokens that `model` holds."""
    return Ranks.current().concatenate(x, dim) if isinstance(model.tok_embeddings, SummedEmbedding) else x


def _column_unit(storage: Storage) -> int:
    """A group of quantised columns has one scale, so it stays on one rank."""
    return GROUP if storage.blocks in BITS else 1
