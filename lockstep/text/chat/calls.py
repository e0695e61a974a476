"""Reads the tool calls in one region of a reply."""

import json
from typing import Any

from lockstep.text.chat.extra import from_transformers
from lockstep.text.chat.formats import Field
from lockstep.text.chat.tools import argument_types, function_of

# Where ordinary tokens spell out a tag that is a token of its own, this goes inside it, so that it matches nothing.
# Unicode sets the character aside for such uses.
BLUNT = "\ufdd0"


def read_calls(text: str, field: Field, functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The name and arguments of each call in `text`, which includes its tags. It is empty if any part is malformed."""
    parsing = from_transformers("chat_parsing", "a parsed reply")
    template = {"start_anchor_pattern": r"\A", "fields": {"calls": field | {"repeats": True}}}
    try:
        found = parsing.parse_response(text, template, prefix="", tools=list(map(_typed, functions)))["calls"]
        listed = [call for region in found for call in (region if isinstance(region, list) else [region])]
        calls = [_name_and_arguments(function_of(call), functions) for call in listed]
        return json.loads(json.dumps(calls, ensure_ascii=False, allow_nan=False).replace(BLUNT, "").encode())
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return []


def _typed(function: dict[str, Any]) -> dict[str, Any]:
    """XML has only text, which the parser converts by an argument's "type". It follows no references itself."""
    types = argument_types(function.get("parameters") or {})
    return {"name": function["name"], "parameters": {"properties": {key: {"type": types[key]} for key in types}}}


def _name_and_arguments(call: dict[str, Any], functions: list[dict[str, Any]]) -> dict[str, Any]:
    name, arguments = call["name"], call.get("arguments", call.get("parameters"))
    if arguments is None and any(function["name"] == name for function in functions):
        arguments = {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    others = call.keys() - {"name", "arguments", "parameters", "type", "id"}
    if others or not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("this is not a call")
    return {"name": name, "arguments": arguments}
