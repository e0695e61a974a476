"""The names of GGUF files: which of them are models, and which belong together."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from lockstep.support.errors import CheckpointError

_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.ASCII | re.IGNORECASE)
# Repositories keep vision projectors and calibration statistics beside their models, in the same format.
_COMPANION = re.compile(r"mmproj|(^|[-_.])imatrix\.gguf$", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_gguf(path: Path) -> bool:
    """Whether this is a file that claims to be GGUF. Some programs store models under names with no suffix."""
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return is_gguf_name(path.name) or file.read(4) == b"GGUF"
    except OSError:
        return is_gguf_name(path.name)


def check_gguf_file(name: str, value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if value is not None and (not (path := PurePath(value)).name or path.anchor or ".." in path.parts):
        raise ValueError(f"{name} must name a file inside the model's folder or repository, not {value!r}")
    return value


def split_names(name: str) -> list[str]:
    """The names of all the files of a model, in order, given that of any one of them."""
    if not (match := _SPLIT.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def files_in(folder: Path) -> list[str]:
    """A folder's GGUF files. Large models are often published with a subfolder for each type."""
    return [path.relative_to(folder).as_posix() for pattern in ("*.gguf", "*/*.gguf") for path in folder.glob(pattern)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model."""
    models = (file for file in files if is_gguf_name(file) and not _COMPANION.search(PurePath(file).name))
    return sorted({split_names(file)[0] for file in models})


def choose_model(owner: str, files: Iterable[str], wanted: str | None) -> str:
    """The `wanted` one of the files of a folder or repository, or else its only model."""
    files = set(files)
    if wanted is not None and wanted in files:
        return wanted
    models = models_among(files)
    if wanted is not None:
        others = f": it has {', '.join(models)}" if models else ", nor any other GGUF model"
        raise CheckpointError(f"{owner} has no file {wanted}{others}")
    if len(models) != 1:
        raise CheckpointError(f"{owner} holds {len(models)} GGUF models. Choose one as gguf_file: {', '.join(models)}")
    return models[0]
