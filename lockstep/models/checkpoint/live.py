"""A transformers model in memory as a checkpoint. It is known by its attributes, so transformers is not imported."""

import json
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.models.checkpoint.fp8 import Fp8Weights
from lockstep.models.checkpoint.hub import Token
from lockstep.models.checkpoint.source import Checkpoint, Entry
from lockstep.models.checkpoint.tokenizer_sources import tokenizer_folder
from lockstep.support.errors import CheckpointError
from lockstep.text.tokenizer import Tokenizer, load_tokenizer


class LiveCheckpoint(Checkpoint):
    """`revision` and `token` serve to find the tokenizer, under the name that the model was loaded from."""

    def __init__(self, module: nn.Module, revision: str | None = None, token: Token = None) -> None:
        model: Any = module
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = module.module
        if not hasattr(getattr(model, "config", None), "to_json_string"):
            raise TypeError(f"{type(model).__name__} is not a transformers model: it has no config of that library")
        self._origin = str(model.config.name_or_path or "")
        self._access = revision, token
        self.name, self.metadata = self._origin or type(model).__name__, {}
        self.config = json.loads(model.config.to_json_string())  # This is what `save_pretrained` would write.
        generation = getattr(model, "generation_config", None)
        self._generation_config = generation.to_diff_dict() if generation else {}
        # `torch.compile` adds a level to the names of whatever it wraps.
        state = {name.replace("_orig_mod.", ""): value for name, value in model.state_dict().items()}
        self._tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        for name, tensor in self._tensors.items():
            if problem := _problem(name, tensor):
                raise CheckpointError(f"{self.name}: tensor {name} {problem}")
        stored = {name: Entry(tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors.items()}
        self._fp8 = Fp8Weights(stored, self.config)
        self.entries = self._fp8.entries

    def generation_config(self) -> dict[str, Any]:
        return self._generation_config

    def tokenizer(self) -> Tokenizer | None:
        if not self._origin:
            return None
        try:
            with tokenizer_folder(self._origin, *self._access) as folder:
                return load_tokenizer(folder, self.config)
        except CheckpointError as error:
            warnings.warn(f"Loading {self.name} without its tokenizer, because {error}", stacklevel=2)
            return None

    def _read(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        return self._fp8.read(self._read_stored, tensor_name, index)

    def _read_stored(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        return self._tensors[tensor_name].detach()[index].cpu()


def _problem(name: str, tensor: Tensor) -> str | None:
    if tensor.is_meta:
        return "is on the meta device, or offloaded: load the model's weights into memory, or pass its folder"
    if hasattr(tensor, "full_tensor"):
        return "is a DTensor, of which this process holds only a part: save the model, and pass its folder"
    if tensor.layout != torch.strided:
        return "is not dense"
    if ".base_layer." in name:
        return "lies under a PEFT adapter: pass the result of merge_and_unload()"
    return None
