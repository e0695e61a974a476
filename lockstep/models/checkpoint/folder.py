"""A checkpoint in a folder, which is named by its path or by its name on the hub."""

import json
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lockstep.kernels.formats.quantized import Quantized
from lockstep.models.checkpoint import mxfp4
from lockstep.models.checkpoint.checksums import read_checksums, tensor_checksum, text_checksum
from lockstep.models.checkpoint.fp8 import Fp8Weights
from lockstep.models.checkpoint.gguf.checkpoint import GgufCheckpoint
from lockstep.models.checkpoint.hub import Repository, Token, check_revision, check_token, local_folder
from lockstep.models.checkpoint.live import LiveCheckpoint
from lockstep.models.checkpoint.locating import locate
from lockstep.models.checkpoint.peft_folder import PeftFolder
from lockstep.models.checkpoint.saved_config import SAVED_CONFIG, check_edits
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.checkpoint.weight_files import ADAPTER_CONFIG, is_adapter_alone, open_weight_files
from lockstep.support.errors import CheckpointError
from lockstep.support.files import read_json
from lockstep.text.tokenizer import Tokenizer, load_tokenizer

ModelSource = str | os.PathLike[str] | nn.Module


class FolderCheckpoint(Checkpoint):
    """Opening one checks the header of every weight file."""

    def __init__(self, name: str, folder: Path, commit: str | None = None) -> None:
        self.name, self.folder, self.commit = name, folder, commit
        if not os.path.exists(folder / "config.json"):
            raise CheckpointError(f"{folder} has no config.json")
        self.config = read_json(folder / "config.json")
        files = open_weight_files(folder)
        self.metadata = {key: value for file in files for key, value in file.metadata.items()}
        self._fp8 = Fp8Weights({name: entry for file in files for name, entry in file.entries.items()}, self.config)
        self.entries = mxfp4.widened_entries(self._fp8.entries)
        self._files = {tensor_name: file for file in files for tensor_name in file.entries}
        self.checksums = read_checksums(name, self.metadata)
        if self.checksums is not None:
            saved_config = self.metadata.get(SAVED_CONFIG, "")
            if text_checksum(saved_config) != self.checksums.get(SAVED_CONFIG):
                raise CheckpointError(f"{files[0].path} is damaged: {SAVED_CONFIG} does not match its checksum")
            check_edits(name, json.loads(saved_config), self.config)

    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder / "generation_config.json")

    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.folder, self.config)

    def verify(self, tensor_name: str) -> None:
        if self.checksums and tensor_checksum(partial(self.read, tensor_name)) != self.checksums.get(tensor_name):
            path = self._files[tensor_name].path
            raise CheckpointError(f"{path} is damaged: tensor {tensor_name} does not match its checksum")

    def read_quantized(self, tensor_name: str, index: tuple[slice, ...]) -> Quantized:
        return mxfp4.read_quantized(self._read_stored, tensor_name, index)

    def _read(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        if tensor_name not in self._files:
            return mxfp4.read_widened(self._read_stored, tensor_name, self.shape(tensor_name), index)
        return self._fp8.read(self._read_stored, tensor_name, index)

    def _read_stored(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        return self._files[tensor_name].read(tensor_name, index)


def open_checkpoint(
    model: ModelSource | Checkpoint, revision: str | None = None, token: Token = None, gguf_file: str | None = None
) -> Checkpoint:
    """Open a whole model. An adapter is refused."""
    if isinstance(source := open_source(model, revision, token, gguf_file), PeftFolder):
        raise source.refusal(
            "only Engine.load applies an adapter, and this needs a whole model: pass its base, or merge the two in PEFT"
        )
    return source


def open_source(
    model: ModelSource | Checkpoint, revision: str | None = None, token: Token = None, gguf_file: str | None = None
) -> Checkpoint | PeftFolder:
    """Open whatever a user may pass as a model. The benchmarks bring a checkpoint of their own."""
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, nn.Module):
        if gguf_file is not None:
            raise ValueError("gguf_file names a file in a folder or repository, but the model is already in memory")
        return LiveCheckpoint(model, check_revision("revision", revision), check_token("token", token))
    if not isinstance(model, str | os.PathLike):
        kinds = "a hub name, a folder, a GGUF file or a transformers model"
        raise TypeError(f"a model is {kinds}, not {type(model).__name__}")
    path, commit = locate(model, revision, token, gguf_file)
    name, folder = os.fspath(model), path if path.is_dir() else path.parent
    if path.is_dir() and is_adapter_alone(lambda file: os.path.exists(folder / file)):
        return PeftFolder(name, folder, commit)
    if os.path.exists(folder / ADAPTER_CONFIG):
        warnings.warn(
            f"{name} has a LoRA adapter beside its weights, which may have it merged in already. So it is not applied "
            "unless you also pass it as lora, or to load_adapter",
            stacklevel=2,
        )
    return (FolderCheckpoint if path.is_dir() else GgufCheckpoint)(name, path, commit)


def open_adapter(source: str | os.PathLike[str], revision: str | None = None, token: Token = None) -> PeftFolder:
    """Open a local PEFT folder, or else the adapter of that name on the hub."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an adapter is a hub name or a folder, not {type(source).__name__}")
    name, revision = os.fspath(source), check_revision("revision", revision)
    if folder := local_folder(source, ADAPTER_CONFIG):
        return PeftFolder(name, folder)
    snapshot = Repository(name, revision, token).fetch_adapter()
    return PeftFolder(name, snapshot, snapshot.name)


def open_folder(model: str | os.PathLike[str], revision: str | None = None, token: Token = None) -> FolderCheckpoint:
    """Open a local folder, or else the hub model of that name."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"a model is a hub name or a folder, not {type(model).__name__}")
    if not isinstance(checkpoint := open_checkpoint(model, revision, token), FolderCheckpoint):
        raise CheckpointError(f"{os.fspath(model)} is a GGUF model, which only loads: pass the original checkpoint")
    return checkpoint
