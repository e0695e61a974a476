"""The metadata of a saved folder, which says what format each matrix has. docs/quantization.md describes it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from lockstep.kernels.formats.quantized import OWN_SCHEMES
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.config import StoredTensor
from lockstep.support.errors import CheckpointError

_VERSION, _WEIGHTS, _FORMATS = "lockstep_format_version", "lockstep_weights", "lockstep_formats"
_VERSION_1 = {"int8": "q8_0", "int4": "q4_0"}  # It stored what GGUF stores under these names.


class Saved(NamedTuple):
    weights: str  # This is what the folder was saved as.
    formats: dict[StoredTensor, str]  # These are its quantised matrices.


def is_saved(checkpoint: Checkpoint) -> bool:
    return _VERSION in checkpoint.metadata


def saved_metadata(weights: str, formats: Mapping[str, str]) -> dict[str, str]:
    """The metadata for a folder that is saved as `weights`. `formats` maps each quantised tensor to its format."""
    exceptions = {name: format for name, format in sorted(formats.items()) if format != weights}
    return {_VERSION: "2", _WEIGHTS: weights, _FORMATS: json.dumps(exceptions)}


def read_saved_formats(checkpoint: Checkpoint, names: Mapping[StoredTensor, str]) -> Saved | None:
    """The formats of a folder that Lockstep saved, or None for any other. `names` has each matrix's name in it."""
    if not is_saved(checkpoint):
        return None
    version, weights = checkpoint.metadata[_VERSION], checkpoint.metadata.get(_WEIGHTS, "")
    quantized = {stored: name for stored, name in names.items() if name not in checkpoint}
    if version == "1" and weights in _VERSION_1:
        tables = ("embedding.weight",), ("head.weight",)
        return Saved(
            weights, {stored: _VERSION_1["int8" if stored.parts in tables else weights] for stored in quantized}
        )
    if version.isdecimal() and version not in ("1", "2"):
        raise CheckpointError(
            f"{checkpoint.name} has quantised format {version}, and this Lockstep reads 1 and 2: upgrade it"
        )
    with suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        exceptions = json.loads(checkpoint.metadata[_FORMATS])
        if version == "2" and {weights, *exceptions.values()} <= OWN_SCHEMES.keys():
            return Saved(weights, {stored: exceptions.get(name, weights) for stored, name in quantized.items()})
    raise CheckpointError(f"{checkpoint.name} is damaged: its {_VERSION}, {_WEIGHTS} and {_FORMATS} name no format")
