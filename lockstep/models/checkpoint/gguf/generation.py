"""What a file's metadata says about generating: the ids that end a text, and the publisher's sampling settings."""

from collections.abc import Mapping
from typing import Any

from lockstep.text.vocabularies.gguf.added import END_TOKENS

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The content of the generation_config.json that the model would have."""
    config = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    config |= {"bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"), "eos_token_id": _end_ids(metadata)}
    if any(config[name] is not None for name in ("temperature", "top_k", "top_p", "min_p")):
        config["do_sample"] = True
    return {name: value for name, value in config.items() if value is not None}


def _end_ids(metadata: Mapping[str, Any]) -> list[int]:
    stated = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    tokens = metadata.get("tokenizer.ggml.tokens")
    tokens = tokens if isinstance(tokens, list) else []
    spelled = {token: number for number, token in enumerate(tokens) if token in END_TOKENS}
    if "<|return|>" in spelled:  # In gpt-oss, <|end|> closes the reasoning, and the answer is yet to come.
        spelled.pop("<|end|>", None)
    return list(dict.fromkeys(number for number in (*stated, *spelled.values()) if type(number) is int))
