"""The settings of one request."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lockstep.engine.adapters import check_adapter_name
from lockstep.kernels.ops.sample import MODES
from lockstep.support.checks import (
    Check,
    check_choice,
    check_settings,
    flag,
    integer,
    items,
    number,
    one_of,
    optional,
    setting,
    token_ids,
)
from lockstep.support.errors import blaming

MAX_STOPS = 256  # This limits the stop strings, and also the stop sequences.
MAX_STOP_LENGTH = 1024  # It counts characters or ids.
MAX_GRAMMAR_LENGTH = 1 << 18  # It counts the characters of a regex, a grammar or all choices, or of a schema as JSON.
MAX_SCHEMA_DEPTH = 64
GRAMMAR_FIELDS = ("json_schema", "regex", "choice", "grammar")


def _positive(most: float) -> Check:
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


def _choices(name: str, value: Any) -> tuple[str, ...]:
    choices = items(name, value, MAX_GRAMMAR_LENGTH)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise TypeError(f"{name} must be a list of at least one string")
    _grammar_text(name, "".join(choices))
    return choices


def _json_schema(name: str, value: Any) -> dict[str, Any]:
    """A copy of the schema, given as a mapping, as JSON or as a pydantic class."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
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


_sampling, _stopping, _method = (
    partial(setting, group=group) for group in ("Sampling", "Stopping", "Decoding methods")
)
_at_least_0 = partial(number, least=0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, when to stop and what to return. docs/api.md describes each field."""

    max_tokens: int | None = setting(128, optional(integer))
    min_tokens: int = _stopping(0, integer, "Hold back end tokens until there are this many.")
    temperature: float = _sampling(1.0, _at_least_0, "0 is greedy.")
    top_k: int | None = _sampling(0, optional(_top_k), "Keep this many of the likeliest tokens. 0 keeps all.")
    top_p: float = _sampling(1.0, _positive(1), "Keep the likeliest tokens up to this much probability.")
    min_p: float = _sampling(
        0.0, partial(_at_least_0, most=1), "Keep tokens with at least this share of the best one's probability."
    )
    seed: int | None = _sampling(None, partial(integer, least=-(2**63), most=2**64 - 1), "Makes the output repeatable.")
    timeout: float | None = _stopping(None, _at_least_0, "Stop after this many seconds.")
    truncate_prompt_tokens: int | None = _stopping(
        None, partial(integer, least=1), "Keep only this many from the prompt's end."
    )
    adapter: str | None = setting(None, check_adapter_name)

    stop: str | Sequence[str] = setting((), optional(_stop_strings, ()))
    stop_token_ids: Sequence[int] = setting((), optional(lambda name, value: tuple(token_ids(name, value)), ()))
    stop_sequences: Sequence[Sequence[int]] = setting((), optional(_stop_sequences, ()))
    ignore_eos: bool = _stopping(False, flag, "Go on past the model's end token.")

    repetition_penalty: float = _sampling(1.0, _positive(math.inf), "Above 1, discourages tokens seen before.")
    presence_penalty: float = _sampling(0.0, number, "Taken from the logit of each token already generated.")
    frequency_penalty: float = _sampling(0.0, number, "The same, for each time that it was generated.")
    logit_bias: Mapping[int, float] | None = setting(None, _logit_bias, hash=False)
    no_repeat_ngram_size: int = _sampling(0, optional(integer, 0), "Never repeat a run of this many tokens.")
    dola_layers: str | Sequence[int] | None = setting(None, check_dola_layers)
    json_schema: Mapping[str, Any] | str | type | None = setting(None, _json_schema, hash=False)
    regex: str | None = _method(None, _grammar_text, "Write text that matches this regular expression.")
    choice: Sequence[str] | None = setting(None, _choices)
    grammar: str | None = _method(None, _grammar_text, "Write text that follows this grammar, in Lark or GBNF.")
    logits_processors: Sequence[Callable[[Tensor, Tensor], Tensor]] = setting((), optional(_callables, ()))
    stopping_criteria: Sequence[Callable[[Tensor, Tensor], Any]] = setting((), optional(_callables, ()))

    skip_special_tokens: bool = _sampling(True, flag, "Leave special tokens out of the text.")
    top_logprobs: int = _sampling(0, integer, "Report this many of the likeliest tokens at each position.")
    logprobs_mode: str = _sampling("raw", one_of(MODES), "raw, tempered or processed.")
    return_logits: bool = setting(False, flag)
    return_scores: bool = setting(False, flag)
    return_hidden_states: bool = setting(False, flag)
    return_attentions: bool = setting(False, flag)

    def __post_init__(self) -> None:
        check_settings(self)
        with blaming("min_tokens"):
            if self.max_tokens is not None and self.min_tokens > self.max_tokens:
                raise ValueError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        if len(given := [name for name in GRAMMAR_FIELDS if getattr(self, name) is not None]) > 1:
            with blaming(given[1]):
                raise ValueError(f"give {given[0]} or {given[1]}, not both")
