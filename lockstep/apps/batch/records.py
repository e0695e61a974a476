"""Results as JSON objects."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from lockstep import Completion, Score
from lockstep.apps.batch.rows import Fields, Row

# Timings are left out, so that equal jobs write equal files.
_COMPLETION_FIELDS = ("text", "token_ids", "logprobs", "top_logprobs", "finish_reason", "prompt_token_ids", "seed")
GENERATION_KEYS = frozenset({*_COMPLETION_FIELDS, "score", "completions", "error"})
SCORING_KEYS = frozenset({*Score.__dataclass_fields__, "scores", "best", "error"})

# JSON allows these inside a string, but many readers split lines at them.
_LINE_BREAKS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


def generation_fields(completions: Sequence[Completion], parses: bool) -> Fields:
    """Return the fields of the first completion and, if there are several, all of them under "completions"."""
    each = [
        {name: getattr(completion, name) for name in _COMPLETION_FIELDS}
        | ({} if completion.score is None else {"score": completion.score})
        | ({"message": completion.message} if parses else {})
        for completion in completions
    ]
    return each[0] | ({"completions": each} if len(each) > 1 else {})


def choice_fields(scores: Sequence[Score]) -> Fields:
    best = max(range(len(scores)), key=lambda index: scores[index].total)
    return {"best": best, "scores": [asdict(score) for score in scores]}


def echo(row: Row, result_keys: Collection[str]) -> Fields:
    """Return the input's keys as the output repeats them. One that a result would hide gets "input_" before it."""
    kept = {}
    for key, value in row.fields.items():
        if key in result_keys and key != "seed":  # The result's seed is the row's own.
            while key in result_keys or key in row.fields:
                key = f"input_{key}"
        kept[key] = value
    return kept


def make_record(row: Row, result: Fields, result_keys: Collection[str]) -> Fields:
    if "error" in result:
        result = {"error": f"{row.place}: {result['error']}"}
    return echo(row, result_keys) | result


def is_record_of(record: Fields, row: Row, result_keys: Collection[str]) -> bool:
    expected = echo(row, result_keys)
    own_seed = expected.pop("seed", None) if "seed" in result_keys else None
    repeated = {key: value for key, value in record.items() if key not in result_keys}
    return repeated == expected and own_seed in (None, record.get("seed"))


def to_json(record: Fields) -> str:
    """Return one line of strict JSON that can be written as UTF-8. A number that is not finite becomes null."""
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(record), ensure_ascii=False)
    return text.translate(_LINE_BREAKS).encode(errors="backslashreplace").decode()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
