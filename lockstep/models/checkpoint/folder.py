"""A model's files, opened from a folder or from the hub."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.models.checkpoint import hub
from lockstep.models.checkpoint.weight_files import WeightFile, open_weight_files
from lockstep.support.errors import CheckpointError
from lockstep.support.files import read_json

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class Checkpoint:
    """The config and tensors in a folder. Opening checks every file's header; tensors are read on demand."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        if not os.path.exists(folder / "config.json"):
            raise CheckpointError(f"{folder} has no config.json")
        self.config = self.read_json("config.json")
        files = open_weight_files(folder)
        self.metadata = {key: value for file in files for key, value in file.metadata.items()}
        self._files = {tensor_name: file for file in files for tensor_name in file.entries}

    @classmethod
    def open(cls, name_or_folder: "str | os.PathLike[str] | Checkpoint") -> "Checkpoint":
        """Open a local folder, or else the hub model of that name."""
        if isinstance(name_or_folder, Checkpoint):  # The benchmarks bring random weights this way.
            return name_or_folder
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"a model is a hub name or a folder, not {type(name_or_folder).__name__}")
        name = os.fspath(name_or_folder)
        path = os.path.expanduser(name)
        if os.path.isdir(path):
            return cls(name, Path(path).absolute())
        if os.path.exists(path):
            raise CheckpointError(f"{name} is a file: pass the folder that holds config.json and the weights")
        if isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name):
            return cls(name, hub.fetch(name))
        raise CheckpointError(f"there is no folder {name!r}")

    def read_json(self, filename: str) -> dict[str, Any]:
        """One of the folder's JSON files, or an empty dictionary if it is absent."""
        return read_json(self.folder / filename)

    def __contains__(self, tensor_name: str) -> bool:
        return tensor_name in self._files

    def shape(self, tensor_name: str) -> tuple[int, ...]:
        return self._file(tensor_name).entries[tensor_name].shape

    def dtype(self, tensor_name: str) -> torch.dtype:
        return self._file(tensor_name).entries[tensor_name].dtype

    def read(self, tensor_name: str, index: tuple[slice, ...] = ()) -> Tensor:
        """`tensor[index]`, as a view of the mapped file. Copy from it and drop it to keep memory low."""
        return self._file(tensor_name).read(tensor_name, index)

    def _file(self, tensor_name: str) -> WeightFile:
        if tensor_name not in self._files:
            raise CheckpointError(f"{self.name} has no tensor {tensor_name}")
        return self._files[tensor_name]
