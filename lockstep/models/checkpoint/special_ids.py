"""The ids that begin and end a text, which a checkpoint may name in several places."""

from dataclasses import dataclass
from typing import Any

from lockstep.models.checkpoint.source import Checkpoint
from lockstep.support.errors import CheckpointError
from lockstep.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    eos: frozenset[int]


def special_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> SpecialIds:
    """The first BOS and every EOS that the generation config, the config and the tokenizer name.

    Ids that the model does not have are left out: configs often keep their family's default, or say -1.
    """
    text_config = checkpoint.config.get("text_config") or {}
    configs = [
        ("generation_config.json", checkpoint.generation_config()),
        ("config.json", checkpoint.config),
        ("config.json", text_config),
    ]
    vocab_size = (text_config or checkpoint.config).get("vocab_size") or float("inf")

    def named(role: str) -> list[int]:
        ids = [token_id for file, config in configs for token_id in _listed_ids(file, config, f"{role}_id")]
        if tokenizer and (own := getattr(tokenizer, f"{role}_id")) is not None:
            ids.append(own)
        return [token_id for token_id in ids if 0 <= token_id < vocab_size]

    return SpecialIds(next(iter(named("bos_token")), None), frozenset(named("eos_token")))


def _listed_ids(file: str, config: dict[str, Any], key: str) -> list[int]:
    value = config.get(key)
    ids = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if any(type(item) is not int for item in ids):
        raise CheckpointError(f"{file}: {key} must be an integer, a list of them or null, not {value!r}")
    return ids
