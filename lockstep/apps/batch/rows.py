"""The rows of an input file: JSON Lines, or plain text with a prompt on each line."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lockstep.apps.batch.text import Line, name_of, read_lines

Fields = dict[str, Any]
InputFormat = Literal["auto", "jsonl", "text"]

MAX_DEPTH = 128
_QUOTED_LENGTH = 200  # How much of a bad line its result repeats.
_OBJECT_START = re.compile(r'\s*\{\s*"')
_DOCUMENT_START = re.compile(r"\s*(\[\s*\{|[\[{]\s*$)")  # An array of objects, or a bracket on a line of its own.


@dataclass(frozen=True)
class Row:
    number: int  # It starts at 0. Blank lines are not counted, so they change no seed.
    line: int
    fields: Fields
    fault: str | None = None


def read_rows(path: Path, format: InputFormat = "auto") -> Iterator[Row]:
    """A row for each line that is not blank, in constant memory."""
    for number, line in enumerate(line for line in read_lines(path) if line.fault or line.text.strip()):
        if format == "auto":
            format = _detect_format(path, line)
        text, fault = line.text.removesuffix("\n"), line.fault
        try:
            fields = {} if fault else _parse_object(text) if format == "jsonl" else {"prompt": text}
        except ValueError as error:
            fields, fault = {}, str(error)
        yield Row(number, line.number, {"input": _quote(text)} if fault else fields, fault)


def _detect_format(path: Path, first: Line) -> InputFormat:
    named_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if named_json and _DOCUMENT_START.match(first.text):
        raise ValueError(
            f"{name_of(path)}, line {first.number}: this is one JSON document, not JSON Lines: "
            "write one object on each line"
        )
    return "jsonl" if named_json or _OBJECT_START.match(first.text) else "text"


def _quote(text: str) -> str:
    return text[:_QUOTED_LENGTH].encode(errors="replace").decode()


def _parse_object(text: str) -> Fields:
    too_deep = ValueError(f"nested more than {MAX_DEPTH} levels deep")
    try:
        fields = json.loads(text, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(fields, dict):
        raise ValueError(f"expected a JSON object, not {type(fields).__name__}")
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return fields
    raise too_deep


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> Fields:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return fields
