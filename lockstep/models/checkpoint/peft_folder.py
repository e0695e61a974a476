"""A LoRA adapter as PEFT saves it. Whatever would make PEFT compute something else than Lockstep does is an error."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.models.checkpoint.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, open_adapter_weights
from lockstep.support.checks import flag, integer, number
from lockstep.support.errors import CheckpointError
from lockstep.support.files import read_json

_READ = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path", "revision"}
# These only label the adapter, steer its training, or choose the modules, which the tensors' names say too.
_WITHOUT_EFFECT = {
    "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying",
    "megatron_core", "qalora_group_size", "eva_config", "corda_config", "astra_config", "lora_ga_config",
}  # fmt: skip
# These may have only the listed values. Any other field must be unset, so that one from a later PEFT is refused too.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": (None, "none"),
    # The others, such as PiSSA, change the base weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_UNSET: tuple[Any, ...] = (None, False, "", [], {})
_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.weight)")


class Lora(NamedTuple):
    """One module's update, `scale * b @ a`. For an embedding the columns of `a` are tokens."""

    module: str
    a: Tensor
    b: Tensor
    scale: float
    is_lookup: bool


class PeftFolder:
    """Opening one checks its config and the names of its tensors."""

    def __init__(self, name: str, folder: Path, commit: str | None = None) -> None:
        self.name, self.folder, self.commit = name, folder, commit
        if not os.path.exists(folder / ADAPTER_CONFIG):
            raise CheckpointError(f"{name} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
        self._config = read_json(folder / ADAPTER_CONFIG)
        self._check_options()
        if not (path := next((folder / file for file in ADAPTER_WEIGHTS if os.path.lexists(folder / file)), None)):
            raise CheckpointError(f"{name} has no weights: expected {' or '.join(ADAPTER_WEIGHTS)}")
        self._file = open_adapter_weights(path)
        self._modules: dict[str, dict[str, str]] = {}  # For each module, its tensors' names by their last parts.
        for tensor_name in self._file.entries:
            if not (match := _TENSOR.fullmatch(str(tensor_name).removeprefix(_PREFIX))):
                raise self.refusal(f"tensor {tensor_name} is not a LoRA factor, and Lockstep computes nothing else")
            self._modules.setdefault(match[1], {})[match[2]] = tensor_name

    def base(self) -> tuple[str, str | None]:
        """The name and the revision of the model that it was trained on."""
        name, revision = self._config.get("base_model_name_or_path"), self._config.get("revision")
        if not (name and isinstance(name, str) and isinstance(revision, str | None)):
            raise CheckpointError("base_model_name_or_path names no model")
        return name, revision or None

    def loras(self) -> Iterator[Lora]:
        for module, names in self._modules.items():
            is_lookup = any("embedding" in kind for kind in names)
            kinds = [f"lora_embedding_{factor}" if is_lookup else f"lora_{factor}.weight" for factor in "AB"]
            if (factors := names.keys() - {"base_layer.weight"}) and factors != set(kinds):
                raise self.refusal(f"{module} needs {' and '.join(kinds)}, but it has {' and '.join(sorted(factors))}")
            if factors:
                a, b = (self._read(names[kind]) for kind in kinds)
                rank, scale = self._rank_and_scale(module)
                if (len(a), b.shape[1]) != (rank, rank):
                    shapes = f"{list(a.shape)} and {list(b.shape)}"
                    raise self.refusal(f"the config gives {module} rank {rank}, but its factors have shapes {shapes}")
                yield Lora(module, a, b, scale, is_lookup)

    def base_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The copies that PEFT saves of the model's own embedding and output layer, if it adapts them."""
        for module, names in self._modules.items():
            if "base_layer.weight" in names:
                yield module, self._read(names["base_layer.weight"])

    def refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"the adapter {self.name}: {problem}")

    def _check_options(self) -> None:
        for option, value in ({"peft_type": None} | self._config).items():
            if option not in _READ | _WITHOUT_EFFECT and value not in _CHOICES.get(option, _UNSET):
                raise self.refusal(f"{ADAPTER_CONFIG} sets {option} to {value!r:.80}, which Lockstep does not compute")

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        try:
            rank = integer("r", self._setting("r", "rank_pattern", module), 1)
            alpha = number("lora_alpha", self._setting("lora_alpha", "alpha_pattern", module), -1e30, 1e30)
            is_stabilized = flag("use_rslora", self._config.get("use_rslora") or False)
            return rank, alpha / (math.sqrt(rank) if is_stabilized else rank)
        except (TypeError, ValueError, OverflowError) as error:
            raise self.refusal(f"in {ADAPTER_CONFIG}, {error}") from None

    def _setting(self, option: str, exceptions: str, module: str) -> Any:
        """The value of the first pattern that matches the end of the module's name, or else the general one."""
        patterns = self._config.get(exceptions) or {}
        if not isinstance(patterns, dict):
            raise TypeError(f"{exceptions} must map names of modules to numbers")
        try:
            matching = [value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except re.error as error:
            raise ValueError(f"{exceptions} holds an invalid regular expression ({error})") from None
        return matching[0] if matching else self._config.get(option, 8)

    def _read(self, name: str) -> Tensor:
        shape, dtype, _ = self._file.entries[name]
        if len(shape) != 2 or 0 in shape or not dtype.is_floating_point or dtype.itemsize < 2:
            raise self.refusal(f"tensor {name} is {dtype} {list(shape)}, not a matrix of floats of 16 bits or more")
        tensor = self._file.read(name, ())
        tensor = tensor.float() if dtype == torch.float64 else tensor
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise self.refusal(f"tensor {name} holds NaN or infinity")
        return tensor
