"""Lists a file's tensors as transformers would name and hold them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import mul

from lockstep.models.checkpoint.gguf.ggml import FLOAT_TYPES, GgmlTensor, can_decode
from lockstep.models.checkpoint.gguf.layouts import unfuse, view_of
from lockstep.models.checkpoint.gguf.names import NAMES, Names
from lockstep.models.checkpoint.gguf.views import View
from lockstep.models.config import DecoderConfig
from lockstep.models.families.settings import MAX_EXPERTS
from lockstep.support.errors import CheckpointError

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias|\.scale|)", re.ASCII)
_ROPE_FACTORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")  # These have gone into the config.


def list_views(
    tensors: Mapping[str, GgmlTensor], model_type: str, config: DecoderConfig, spare_layers: int
) -> Iterator[tuple[str, View]]:
    """Each tensor under transformers' name. The file has `spare_layers` after the config's, which are left out."""
    names, depth = NAMES[model_type], len(config.layers)
    tensors, factors = _separate_factors(tensors, names)
    for name, tensor in tensors.items():
        layer, module, suffix = _parse(name)
        if module in _ROPE_FACTORS or layer in range(depth, depth + spare_layers):
            continue
        block = config.layers[layer] if layer is not None and layer < depth else None
        table = names.block if block else names.outer if layer is None else {}
        prefix = f"{names.block_prefix}.{layer}." if block else ""
        for expert, (whole, factor) in enumerate(_unstack(name, tensor, factors.get(name))):
            for part, stored in unfuse(model_type, block, module, whole) if block else [(module, whole)]:
                if (renamed := _rename(table, part, suffix)) is None:
                    raise CheckpointError(f"tensor {name} has no place in this {model_type} model")
                view = view_of(model_type, block, part, stored)
                view = view if factor == 1 else replace(view, restore=partial(mul, factor))
                yield prefix + renamed.format(expert), view


def _separate_factors(
    tensors: Mapping[str, GgmlTensor], names: Names
) -> tuple[dict[str, GgmlTensor], dict[str, list[float]]]:
    """Take out the tensors that go with NVFP4 matrices, and give the factors for those matrices by their names.

    A `.scale` multiplies a matrix, or each of a stack. An `.input_scale` serves only to round the inputs.
    """
    others, factors = dict(tensors), {}
    for name in [name for name, tensor in tensors.items() if tensor.type == "NVFP4"]:
        stem = name.removesuffix(".weight")
        others.pop(f"{stem}.input_scale", None)
        # Gemma 4's router applies the scales of its experts.
        if f"{_parse(name)[1]}.scale" not in names.block and (scale := others.pop(f"{stem}.scale", None)):
            _check_type(f"{stem}.scale", scale)
            factors[name] = scale.read().flatten().tolist()
    return others, factors


def _unstack(name: str, tensor: GgmlTensor, factors: list[float] | None) -> Iterator[tuple[GgmlTensor, float]]:
    """A stack gives a tensor for each expert, since its gates and its values may be of different types."""
    is_stack = name.endswith(("_exps.weight", "_exps.bias"))
    if is_stack and (len(tensor.shape) == 1 or tensor.shape[0] > MAX_EXPERTS):
        raise CheckpointError(f"tensor {name} has the shape {list(tensor.shape)}, so it is no stack of experts")
    parts = tensor.unbind() if is_stack else [tensor]
    _check_type(name, parts[0])
    if factors is not None and len(factors) != len(parts):
        raise CheckpointError(f"tensor {name} needs {len(parts)} scales, but has {len(factors)}")
    return zip(parts, factors or [1.0] * len(parts), strict=True)


def _check_type(name: str, tensor: GgmlTensor) -> None:
    if not can_decode(tensor.type) or (len(tensor.shape) == 1 and tensor.type not in FLOAT_TYPES):
        raise CheckpointError(f"tensor {name} has the type {tensor.type}, which cannot be decoded")


def _parse(name: str) -> tuple[int | None, str, str]:
    """For example, `blk.3.attn_q.weight` gives 3, `attn_q` and `.weight`."""
    match = _NAME.fullmatch(name)
    assert match is not None
    return int(match[1]) if match[1] else None, match[2], match[3]


def _rename(table: Mapping[str, str], module: str, suffix: str) -> str | None:
    if module + suffix in table:
        return table[module + suffix]
    return table[module] + suffix if module in table and suffix in (".weight", ".bias") else None
