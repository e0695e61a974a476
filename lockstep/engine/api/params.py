"""The settings of one request."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lockstep.kernels.ops.sample import MODES
from lockstep.support.checks import check_choice, flag, integer, items, number, token_ids

MAX_STOPS = 256  # Strings, and also id sequences.
MAX_STOP_LENGTH = 1024  # Characters or ids.
MAX_GRAMMAR_LENGTH = 1 << 18  # Characters of a regex, or of a schema as JSON.
MAX_SCHEMA_DEPTH = 64


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, when to stop and what to return. docs/api.md describes each field."""

    max_tokens: int = 128
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    timeout: float | None = None
    truncate_prompt_tokens: int | None = None

    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    stop_sequences: Sequence[Sequence[int]] = ()
    ignore_eos: bool = False

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    no_repeat_ngram_size: int = 0
    dola_layers: str | Sequence[int] | None = None
    json_schema: Mapping[str, Any] | str | None = field(default=None, hash=False)
    regex: str | None = None
    logits_processors: Sequence[Callable[[Tensor, Tensor], Tensor]] = ()
    stopping_criteria: Sequence[Callable[[Tensor, Tensor], Any]] = ()

    top_logprobs: int = 0
    logprobs_mode: str = "raw"
    return_logits: bool = False
    return_scores: bool = False
    return_hidden_states: bool = False
    return_attentions: bool = False

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        if self.json_schema is not None and self.regex is not None:
            raise ValueError("give json_schema or regex, not both")


_Check = Callable[[str, Any], Any]


def _optional(check: _Check, default: object = None) -> _Check:
    return lambda name, value: default if value is None else check(name, value)


def _positive(most: float) -> _Check:
    def check(name: str, value: Any) -> float:
        if number(name, value, 0, most) == 0:
            raise ValueError(f"{name} must be more than 0")
        return float(value)

    return check


def _top_k(name: str, value: Any) -> int:
    # Trainers' configs often hold it as a float.
    return integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, -1)


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else items(name, value, MAX_STOPS)
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"{name} must hold strings, not {string!r}")
        if not 0 < len(string) <= MAX_STOP_LENGTH:
            raise ValueError(f"a {name} string must have 1 to {MAX_STOP_LENGTH} characters, not {len(string)}")
    return strings


def _stop_sequences(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    listed = items(name, value, MAX_STOPS)
    sequences = tuple(tuple(token_ids(f"an entry of {name}", ids, most=MAX_STOP_LENGTH)) for ids in listed)
    if not all(sequences):
        raise ValueError(f"{name} holds an empty sequence")
    return sequences


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map token ids to numbers, not be a {type(value).__name__}")
    biases = [bias if bias == -math.inf else number(f"a bias in {name}", bias) for bias in value.values()]
    return dict(zip(token_ids(name, list(value)), biases, strict=True))


def check_dola_layers(name: str, value: Any) -> str | tuple[int, ...]:
    if isinstance(value, str):
        check_choice(name, value, ("low", "high"))
        return value
    return tuple(integer(f"a layer in {name}", layer) for layer in items(name, value))


def _grammar_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"{name} has {len(value)} characters, and the limit is {MAX_GRAMMAR_LENGTH}")
    return value


def _json_schema(name: str, value: Any) -> dict[str, Any]:
    """A copy of the schema, given as a mapping or as JSON."""
    too_deep = ValueError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    try:
        text = value if isinstance(value, str) else json.dumps(dict(value) if isinstance(value, Mapping) else value)
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be written as JSON: {error}") from None
    try:
        schema = json.loads(_grammar_text(name, text))
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise TypeError(f"{name} must be a JSON object, not {type(schema).__name__}")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return schema


def _callables(name: str, value: Any) -> tuple[Callable[..., Any], ...]:
    functions = items(name, value)
    if not all(map(callable, functions)):
        raise TypeError(f"{name} must hold callables of (input_ids, scores)")
    return functions


def _mode(name: str, value: Any) -> str:
    check_choice(name, value, MODES)
    return value


_CHECKS: dict[str, _Check] = {
    "max_tokens": integer,
    "min_tokens": integer,
    "temperature": lambda name, value: number(name, value, 0),
    "top_k": _optional(_top_k),
    "top_p": _positive(1),
    "min_p": lambda name, value: number(name, value, 0, 1),
    "seed": _optional(lambda name, value: integer(name, value, -(2**63), 2**64 - 1)),
    "timeout": _optional(lambda name, value: number(name, value, 0)),
    "truncate_prompt_tokens": _optional(lambda name, value: integer(name, value, 1)),
    "stop": _optional(_stop_strings, ()),
    "stop_token_ids": _optional(lambda name, value: tuple(token_ids(name, value)), ()),
    "stop_sequences": _optional(_stop_sequences, ()),
    "ignore_eos": flag,
    "repetition_penalty": _positive(math.inf),
    "presence_penalty": number,
    "frequency_penalty": number,
    "logit_bias": _optional(_logit_bias),
    "no_repeat_ngram_size": _optional(integer, 0),
    "dola_layers": _optional(check_dola_layers),
    "json_schema": _optional(_json_schema),
    "regex": _optional(_grammar_text),
    "logits_processors": _optional(_callables, ()),
    "stopping_criteria": _optional(_callables, ()),
    "top_logprobs": integer,
    "logprobs_mode": _mode,
    "return_logits": flag,
    "return_scores": flag,
    "return_hidden_states": flag,
    "return_attentions": flag,
}
