"""Writes a saved folder's `model.safetensors`, with its checksums. The same tensors always give the same bytes."""

import json
import shutil
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lockstep.models.checkpoint.checksums import CHECKSUMS, tensor_checksum, text_checksum
from lockstep.models.checkpoint.saved_config import SAVED_CONFIG
from lockstep.support.files import read_json


def write_weight_file(folder: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """`folder` must have its config.json already, since the file keeps a copy of that."""
    path, config = folder / "model.safetensors", json.dumps(read_json(folder / "config.json"))
    checksums = {name: tensor_checksum(partial(tensors.__getitem__, name)) for name in tensors}
    checksums[SAVED_CONFIG] = text_checksum(config)
    try:
        save_file(tensors, path, metadata | {SAVED_CONFIG: config, CHECKSUMS: json.dumps(checksums)})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask.
    _sort_metadata(path)


def _sort_metadata(path: Path) -> None:
    """safetensors writes the metadata's keys in another order each time. Sorting them keeps the header's length."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= length
        file.seek(8)
        file.write(text.ljust(length))
