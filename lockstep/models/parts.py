"""Where each named part of a model (see `config.Source`) lives in the decoder, which fuses some of them."""

from dataclasses import dataclass

from torch import Tensor, nn

from lockstep.kernels.formats.matrix import Matrix
from lockstep.models.decoder import Block, TransformerDecoder
from lockstep.models.layers import Linear, Normalization


@dataclass(frozen=True)
class Part:
    target: Matrix | Tensor
    rows: range  # The rows of `target` that it fills.
    shape: tuple[int, ...]  # Of the whole part, as `[outputs, inputs]` or `[size]`.
    # Where `target`'s share starts in the whole part, if the model is split over ranks.
    first_row: int = 0
    first_column: int = 0


def find_parts(model: TransformerDecoder) -> dict[str, Part]:
    parts = _parts_of("embedding", model.tok_embeddings) | _parts_of("norm", model._norm)
    if not model._config.tied:
        parts |= _parts_of("head", model._head)
    for number, table in enumerate(model._positions):
        parts |= _parts_of(f"positions.{number}", table)
    for number, block in enumerate(model._blocks):
        assert isinstance(block, Block)
        fused = _fused_rows(block)
        for name, module in block.named_children():
            for part, rows in fused.get(name, {name: None}).items():
                parts |= _parts_of(f"blocks.{number}.{part}", module, rows)
    return parts


def _fused_rows(block: Block) -> dict[str, dict[str, range | None]]:
    config = block.config
    keys = config.heads * config.head_dim
    values = keys + config.kv_heads * config.head_dim
    fused: dict[str, dict[str, range | None]] = {
        "qkv": {
            "query": range(keys),
            "key": range(keys, values),
            "value": range(values, block.qkv.matrix.rows),
        }
    }
    if config.gated:
        fused["up"] = {"gate": range(0, 2 * config.hidden_dim, 2), "up": range(1, 2 * config.hidden_dim, 2)}
    return fused


def _parts_of(name: str, module: nn.Module, rows: range | None = None) -> dict[str, Part]:
    if isinstance(module, Normalization):
        rows = range(len(module.weight))
        parts = {f"{name}.weight": Part(module.weight, rows, (len(rows),))}
    else:
        matrix = module.matrix
        assert isinstance(matrix, Matrix)
        rows = rows or range(matrix.rows)
        parts = {f"{name}.weight": Part(matrix, rows, (len(rows), matrix.columns))}
    if isinstance(module, Linear | Normalization) and module.bias is not None:
        parts[f"{name}.bias"] = Part(module.bias, rows, (len(rows),))
    return parts
