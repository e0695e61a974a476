"""Building a family's table of tensors from the names of its modules."""

from collections.abc import Mapping, Sequence
from itertools import product

from lockstep.models.config import DecoderConfig, StoredTensor
from lockstep.models.decoder import Decoder
from lockstep.models.families.settings import Settings
from lockstep.models.layers.builder import Storage


def list_tensors(
    settings: Settings,
    config: DecoderConfig,
    modules: Mapping[str, str],
    *,
    prefixes: Sequence[str],
    heads: Sequence[str] = ("lm_head.weight",),
    transposed: bool = False,
    norm_offset: float = 0.0,
) -> tuple[StoredTensor, ...]:
    """Spell out each weight and bias that the decoder declares.

    `modules` maps a module's name, with `{}` for a block's number, to the parts that it holds, separated by
    spaces. `prefixes` are what may stand before those names, and `heads` the names of the output layer.
    `transposed` says that the blocks' matrices are stored as [inputs, outputs].
    """
    # With no flag either way, a checkpoint that stores only one of the two matrices can only be a tied one.
    unstated = settings.get("tie_word_embeddings") is None
    declared, tensors = Decoder(config, Storage()).parts, []
    for module, held in modules.items():
        parts = held.split()
        in_block, is_norm = "{}" in module, parts[0].endswith("norm")
        for layer, kind in product(range(len(config.layers) if in_block else 1), ("weight", "bias")):
            filled = tuple(f"blocks.{layer}.{part}.{kind}" if in_block else f"{part}.{kind}" for part in parts)
            if filled[0] not in declared:
                continue
            names = tuple(f"{prefix}{module.format(layer)}.{kind}" for prefix in prefixes)
            if parts == ["embedding"]:
                embeddings = names
                names += tuple(heads) if config.tied or unstated else ()
            is_matrix = in_block and not is_norm and kind == "weight"
            tensors.append(StoredTensor(names, filled, transposed and is_matrix, norm_offset if is_norm else 0.0))
    if not config.tied:
        tensors.append(StoredTensor((*heads, *embeddings) if unstated else tuple(heads), ("head.weight",)))
    return tuple(tensors)
