"""Reads the rows of JSON Lines and of JSON documents. It refuses what a result could not repeat as strict JSON."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from lockstep.apps.batch.rows import Entry, Fields
from lockstep.apps.batch.text import Line, sound_texts

MAX_DEPTH = 128
MAX_DOCUMENT_LENGTH = 1 << 28  # It counts characters.

_SPACE = re.compile(r"\s*")


def json_lines(lines: Iterable[Line]) -> Iterator[Entry]:
    for line in lines:
        if not line.is_blank:
            text = line.text.removesuffix("\n")
            yield Entry(f"line {line.number}", text, partial(_parse_object, text), line.fault)


def json_document(lines: Iterable[Line], name: str, prompt_key: str) -> Iterator[Entry]:
    """Yield the items of an array, or objects that follow one another as `jq` prints them. A string is a prompt."""
    whole = io.StringIO()
    for piece in sound_texts(lines, name):
        whole.write(piece)
        if whole.tell() > MAX_DOCUMENT_LENGTH:
            raise ValueError(f"{name} is over the limit of {MAX_DOCUMENT_LENGTH} characters: save it as JSON Lines")
    document, line, counted = whole.getvalue(), 1, 0
    whole.close()
    try:
        spans = list(_item_spans(document))
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}, line {error.lineno}: {_cause(error)}") from None
    except RecursionError:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep") from None
    for number, (start, end) in enumerate(spans, 1):
        line, counted, text = line + document.count("\n", counted, start), start, document[start:end]
        row = f"{{{json.dumps(prompt_key)}: {text}}}" if text.startswith('"') else text
        yield Entry(f"line {line}, item {number}", text, partial(_parse_object, row))


def parse_json(text: str) -> Any:
    too_deep = ValueError(f"nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(_cause(error)) from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise too_deep


def _item_spans(document: str) -> Iterator[tuple[int, int]]:
    """Yield where each row starts and ends, so that one with a fault can be named and the others kept."""

    def after_space(index: int) -> int:
        space = _SPACE.match(document, index)
        assert space is not None
        return space.end()

    decoder, start = json.JSONDecoder(), after_space(0)
    while start < len(document):
        value, end = decoder.raw_decode(document, start)
        if isinstance(value, list):
            for _ in value:
                start = after_space(start + 1)  # This steps over the bracket or a comma.
                yield start, (item_end := decoder.raw_decode(document, start)[1])
                start = after_space(item_end)
        else:
            yield start, end
        start = after_space(end)


def _parse_object(text: str) -> Fields:
    if not isinstance(fields := parse_json(text), dict):
        raise ValueError(f"expected a JSON object, not {type(fields).__name__}")
    return fields


def _cause(error: json.JSONDecodeError) -> str:
    return f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> Fields:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return fields
