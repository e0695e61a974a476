"""The forms in which trainers hold a model's weights. PEFT's layers are known by their children, not imported."""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

Weights = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_WRAPPERS = (
    "_orig_mod",  # torch.compile
    "module",  # DistributedDataParallel, DeepSpeed
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "pretrained_model",  # TRL's models with a value head
    r"base_model\.(_orig_mod\.)?model",  # This and the rest are PEFT's.
    "base_layer",
    "token_adapter",
    r"modules_to_save\.[^.]+",
)
_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(_WRAPPERS)})\.")


def unwrapped(name: str) -> str:
    """`name` without the levels that wrappers have added to it, at any depth."""
    return _WRAPPER.sub("", name)


def named_tensors(weights: Weights) -> Iterator[tuple[str, object]]:
    """Each name with its value, which is not yet checked. A DTensor is gathered, so all ranks must iterate."""
    pairs: Iterable[Any]
    if isinstance(weights, nn.Module):
        pairs = _of_module(weights)
    elif isinstance(weights, Mapping):  # Ranks must gather in one order, however each built its mapping.
        pairs = ((name, weights[name]) for name in sorted(weights, key=str))
    else:
        pairs = weights if isinstance(weights, Iterable) and not isinstance(weights, str | Tensor) else [weights]
    is_used_up = isinstance(weights, Iterator)
    for pair in pairs:
        is_used_up = False
        match pair:
            case str(name), Tensor(is_meta=False) as value if hasattr(value, "full_tensor"):
                yield name, value.detach().full_tensor()  # type: ignore[attr-defined]
            case str(name), value:
                yield name, value
            case _:
                raise TypeError(
                    "state_dict must be a module, a mapping of names to tensors, or (name, tensor) pairs such as "
                    f"named_parameters() gives, but it holds a {type(pair).__name__} that is no such pair"
                )
    if is_used_up:
        raise ValueError("state_dict is an iterator that gives no tensors: an earlier update may have used it up")


def _of_module(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, object]]:
    """The module's state, with each of PEFT's layers replaced by a plain one that computes the same."""
    layers: dict[str, nn.Module] = {}
    for name, layer in module.named_modules(remove_duplicate=False):
        is_peft_layer = not {"base_layer", "modules_to_save"}.isdisjoint(dict(layer.named_children()))
        if is_peft_layer and not name.startswith(tuple(layers)):
            layers[name and f"{name}."] = layer
    replaced = tuple(map(unwrapped, layers))
    for name, value in module.state_dict().items():
        if not unwrapped(name).startswith(replaced):
            yield prefix + name, value
    for name, layer in layers.items():
        yield from _of_module(_plain_layer(layer), prefix + name)


@torch.no_grad()
def _plain_layer(layer: Any) -> nn.Module:
    """PEFT does the merging, in a copy: merging the trainer's own layer and undoing that would round its weights."""
    is_enabled = not layer.disable_adapters
    if "modules_to_save" in dict(layer.named_children()):
        active = [name for name in layer.active_adapters if is_enabled and name in layer.modules_to_save]
        return layer.modules_to_save[active[0]] if active else layer.original_module
    if layer.merged != is_enabled:
        layer = deepcopy(layer).float()
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            layer.merge() if is_enabled else layer.unmerge()
    return layer.base_layer
