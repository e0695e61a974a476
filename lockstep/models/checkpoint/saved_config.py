"""Compares a saved folder's config.json with the copy that is stored beside its weights.

Users edit that file, so only what an edit does to the model counts. An end token or a length may change freely, rope
and windows with a warning, and the rest of the arithmetic not at all.
"""

import warnings
from dataclasses import replace
from typing import Any

from lockstep.models.config import DecoderConfig
from lockstep.models.families import read_architecture
from lockstep.support.errors import CheckpointError

SAVED_CONFIG = "lockstep_config"
_NO_POSITIONS = {"rope": None, "window": 0, "sharpening": None}


def check_edits(source: str, saved: dict[str, Any], config: dict[str, Any]) -> None:
    if not (edited := _edited_keys(saved, config)):
        return
    before, after = _arithmetic(saved), _arithmetic(config)
    keys = ", ".join(edited)
    if before.with_attention(**_NO_POSITIONS) != after.with_attention(**_NO_POSITIONS):
        raise CheckpointError(
            f"{source}: config.json describes another model than the one that was saved, since it differs in {keys}. "
            "Restore it, or quantise the edited original"
        )
    # LongRoPE's long factors do not show in the model that is compared, which is the one for short sequences.
    if before != after or any(key.endswith("long_factor") for key in edited):
        message = f"{source}: config.json has other settings for positions than it was saved with: {keys}"
        warnings.warn(message, stacklevel=2)


def _arithmetic(config: dict[str, Any]) -> DecoderConfig:
    return replace(read_architecture(config, max_seq_len=1).config, max_positions=0)


def _edited_keys(saved: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """A key inside a section is spelled like `rope_parameters.factor`."""
    keys = []
    for key in sorted(saved.keys() | config.keys()):
        before, after = saved.get(key), config.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            keys += [f"{key}.{inner}" for inner in _edited_keys(before, after)]
        elif before != after:
            keys.append(key)
    return keys
