"""Building a family's table of tensors from the names of its modules."""

from collections.abc import Mapping, Sequence

from lockstep.models.config import DecoderConfig, Source
from lockstep.models.families.settings import Settings


def list_sources(
    settings: Settings,
    config: DecoderConfig,
    modules: Mapping[str, str],
    *,
    prefixes: Sequence[str],
    heads: Sequence[str] = ("lm_head.weight",),
    transposed: bool = False,
    norm_offset: float = 0.0,
) -> tuple[Source, ...]:
    """Spell out the weight and bias of every module.

    `modules` maps a module's name, with `{}` for a block's number, to the parts that it holds, separated by
    spaces. `prefixes` are what may stand before those names, and `heads` the names of the output layer.
    `transposed` says that the blocks' matrices are stored as [inputs, outputs].
    """
    # With no flag either way, a checkpoint that stores only one of the two matrices can only be a tied one.
    unstated = settings.get("tie_word_embeddings") is None
    sources = []
    for module, held in modules.items():
        parts = held.split()
        in_block, is_norm = "{}" in module, parts[0].endswith("norm")
        for layer in range(len(config.layers) if in_block else 1):
            owner = f"blocks.{layer}." if in_block else ""
            for kind in ("weight", "bias") if _has_bias(config, parts[0]) else ("weight",):
                names = tuple(f"{prefix}{module.format(layer)}.{kind}" for prefix in prefixes)
                if parts == ["embedding"]:
                    embeddings = names
                    names += tuple(heads) if config.tied or unstated else ()
                source = Source(
                    names,
                    tuple(f"{owner}{part}.{kind}" for part in parts),
                    transposed=transposed and in_block and not is_norm and kind == "weight",
                    offset=norm_offset if is_norm else 0.0,
                )
                sources.append(source)
    if not config.tied:
        sources.append(Source((*heads, *embeddings) if unstated else tuple(heads), ("head.weight",)))
    return tuple(sources)


def _has_bias(config: DecoderConfig, part: str) -> bool:
    if part in ("query", "key", "value"):
        return config.qkv_bias
    if part == "attention_output":
        return config.attention_output_bias
    if part in ("gate", "up", "down"):
        return config.mlp_bias
    return part.endswith("norm") and config.norm == "layer"
