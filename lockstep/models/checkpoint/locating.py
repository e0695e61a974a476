"""Finds a model's folder or GGUF file from what a user calls it, on this machine or else on the hub."""

import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from lockstep.models.checkpoint.gguf import files as gguf_files
from lockstep.models.checkpoint.hub import Repository, Token, check_revision, check_token, local_folder
from lockstep.models.checkpoint.weight_files import choose_weight_file
from lockstep.support.errors import CheckpointError

_HUB_FILE = re.compile(r"((\w[\w.-]*)/[\w.-]+)(?:/(.+))?", re.ASCII)  # This is owner/repository/file.


class Location(NamedTuple):
    path: Path
    commit: str | None = None  # Only a model from the hub has one.


def locate(model: str | os.PathLike[str], revision: str | None, token: Token, gguf_file: str | None) -> Location:
    revision, token = check_revision("revision", revision), check_token("token", token)
    name, path = os.fspath(model), Path(os.path.expanduser(model))
    if gguf_files.is_gguf_name(name) and not os.path.exists(path):
        model, named_file = _split_hub_file(model)
        gguf_file = gguf_file or named_file
    gguf_file = gguf_files.check_gguf_file("gguf_file", gguf_file)
    if gguf_files.is_gguf(path):
        if gguf_file:
            raise ValueError(f"gguf_file names a file in a folder or repository, but {name} is itself a file")
        _warn_of_unused(revision, f"{name} is a file")
        return Location(path.absolute())
    if folder := local_folder(model, "config.json and the weights"):
        _warn_of_unused(revision, f"{name} is a folder")
        return Location(_model_in(folder, gguf_file))
    repository = Repository(os.fspath(model), revision, token)
    snapshot = repository.fetch_gguf(gguf_file) if gguf_file else repository.fetch_model()
    return Location(_model_in(snapshot, gguf_file), snapshot.name)


def _split_hub_file(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The repository and the file in it. What begins with a local folder is taken for a mistyped path."""
    match = _HUB_FILE.fullmatch(model) if isinstance(model, str) else None
    if not match or os.path.exists(match[2]):
        raise CheckpointError(f"there is no file {os.fspath(model)!r}")
    return match[1], match[3]


def _model_in(folder: Path, gguf_file: str | None) -> Path:
    """The folder itself, unless a GGUF file is asked for or it has no other weights."""
    if gguf_file and os.path.isfile(folder / gguf_file):
        return folder / gguf_file
    if not gguf_file and choose_weight_file(lambda name: os.path.exists(folder / name)):
        return folder
    files = gguf_files.files_in(folder)
    if not gguf_file and not gguf_files.models_among(files):
        return folder
    return folder / gguf_files.choose_model(str(folder), files, gguf_file)


def _warn_of_unused(revision: str | None, reason: str) -> None:
    if revision:
        warnings.warn(f"revision {revision!r} has no effect, since {reason}", stacklevel=3)
