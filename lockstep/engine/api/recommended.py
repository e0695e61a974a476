"""The sampling settings that a model's publisher recommends, in its generation_config.json."""

from collections.abc import Mapping
from typing import Any

from lockstep.engine.api.params import SamplingParams
from lockstep.support.errors import ArgumentError, CheckpointError

_SAME_NAMES = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "no_repeat_ngram_size",
)  # fmt: skip
# For each field of `SamplingParams`, this has its key in the file.
_KEYS = {name: name for name in _SAME_NAMES} | {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
}


def recommended_params(generation_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> SamplingParams:
    """A wrong value in the file is an error only here, and only if it is not overridden."""
    stated: dict[str, Any] = {name: generation_config.get(key) for name, key in _KEYS.items()}
    if generation_config.get("do_sample") is False:
        stated["temperature"] = 0
    stated = {name: value for name, value in stated.items() if value is not None and name not in overrides}
    try:
        return SamplingParams(**stated, **overrides)
    except ArgumentError as error:
        if error.param not in stated:
            raise
        raise CheckpointError(f"generation_config.json: {_KEYS[error.param]} cannot be used: {error}") from None
