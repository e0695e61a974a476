"""Lists a file's tensors as transformers would name and hold them."""

import re
from collections.abc import Iterator, Mapping

from lockstep.models.checkpoint.gguf.ggml import FLOAT_TYPES, GgmlTensor, can_decode
from lockstep.models.checkpoint.gguf.layouts import unfuse, view_of
from lockstep.models.checkpoint.gguf.names import NAMES
from lockstep.models.checkpoint.gguf.views import View
from lockstep.models.config import DecoderConfig
from lockstep.models.families.settings import MAX_EXPERTS
from lockstep.support.errors import CheckpointError

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias|\.scale|)", re.ASCII)
_ROPE_FACTORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")  # These have gone into the config.


def list_views(
    tensors: Mapping[str, GgmlTensor], model_type: str, config: DecoderConfig, spare_layers: int
) -> Iterator[tuple[str, View]]:
    """`spare_layers` follow those of the config, and are left out.

    A stack of experts is listed as a tensor for each expert, since its gates and values may be of different types.
    """
    names, depth = NAMES[model_type], len(config.layers)
    for name, tensor in tensors.items():
        layer, module, suffix = _parse(name)
        if module in _ROPE_FACTORS or layer in range(depth, depth + spare_layers):
            continue
        if not can_decode(tensor.type) or (len(tensor.shape) == 1 and tensor.type not in FLOAT_TYPES):
            raise CheckpointError(f"tensor {name} has the type {tensor.type}, which cannot be decoded")
        block = config.layers[layer] if layer is not None and layer < depth else None
        table = names.block if block else names.outer if layer is None else {}
        prefix = f"{names.block_prefix}.{layer}." if block else ""
        is_stack = module.endswith("_exps") and suffix != ".scale"
        if is_stack and (len(tensor.shape) == 1 or tensor.shape[0] > MAX_EXPERTS):
            raise CheckpointError(f"tensor {name} has the shape {list(tensor.shape)}, so it is no stack of experts")
        for expert, whole in enumerate(tensor.unbind() if is_stack else [tensor]):
            for part, stored in unfuse(model_type, block, module, whole) if block else [(module, whole)]:
                if (renamed := _rename(table, part, suffix)) is None:
                    raise CheckpointError(f"tensor {name} has no place in this {model_type} model")
                yield prefix + renamed.format(expert), view_of(model_type, block, part, stored)


def _parse(name: str) -> tuple[int | None, str, str]:
    """For example, `blk.3.attn_q.weight` gives 3, `attn_q` and `.weight`."""
    match = _NAME.fullmatch(name)
    assert match is not None
    return int(match[1]) if match[1] else None, match[2], match[3]


def _rename(table: Mapping[str, str], module: str, suffix: str) -> str | None:
    if module + suffix in table:
        return table[module + suffix]
    return table[module] + suffix if module in table and suffix in (".weight", ".bias") else None
