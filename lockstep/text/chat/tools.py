"""The tools that a model may call. Each is a dict as OpenAI writes it, or just the dict under its "function"."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from lockstep.support.checks import items
from lockstep.support.errors import first_line
from lockstep.text.chat.extra import from_transformers
from lockstep.text.chat.messages import plain

Tool = dict[str, Any]
Schema = dict[str, Any]

MAX_TOOLS = 1024
_MAX_REFERENCES = 8  # They may go round in a circle.
_JSON_TYPES = {type(None): "null", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_ANY_TYPE = (*_JSON_TYPES.values(), "string")


def read_tools(name: str, tools: Any) -> list[Tool]:
    read = [_read_tool(f"{name}[{index}]", tool) for index, tool in enumerate(items(name, tools, MAX_TOOLS))]
    for tool_name, count in Counter(function_of(tool)["name"] for tool in read).items():
        if count > 1:
            raise ValueError(f"{count} {name} are named {tool_name!r}")
    return read


def function_of(tool: Mapping[str, Any]) -> Any:
    return tool.get("function", tool)


def resolved(schema: Any, root: Schema) -> Schema:
    """The schema with its references into `root` followed. pydantic 1 wraps those in an "allOf" of one."""
    for _ in range(_MAX_REFERENCES):
        match schema:
            case {"$ref": str(pointer), **rest} if isinstance(target := _pointed_at(pointer, root), dict):
                schema = target | rest
            case {"allOf": [dict(only)], **rest} if "properties" not in rest:
                schema = only | rest
            case _:
                break
    return schema if isinstance(schema, dict) else {}


def _pointed_at(pointer: str, root: Schema) -> Any:
    found: Any = {"#": root}
    for key in pointer.split("/"):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def argument_types(parameters: Schema) -> dict[str, list[str]]:
    """The JSON types that each argument may have."""

    def types(schema: Any, depth: int) -> set[str]:
        schema = resolved(schema, parameters)
        if declared := schema.get("type"):
            named = declared if isinstance(declared, list) else [declared]
            return {*map(str, named), *(["null"] if schema.get("nullable") else [])}
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return {_JSON_TYPES.get(type(value), "string") for value in values}
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if isinstance(options, list) and depth < 2:
            return {kind for option in options for kind in types(option, depth + 1)}
        return set(_ANY_TYPE)

    found = {name: types(schema, 0) for name, schema in properties_of(resolved(parameters, parameters)).items()}
    return {name: [kind for kind in _ANY_TYPE if kind in kinds] for name, kinds in found.items()}


def properties_of(schema: Schema) -> dict[str, Any]:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _read_tool(where: str, given: Any) -> Tool:
    tool = _describe(where, given) if inspect.isroutine(given) else plain(where, given)
    if not isinstance(tool, dict):
        raise TypeError(f"{where} must be a dict or a typed function, not {type(given).__name__}")
    function = function_of(tool)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise ValueError(f'{where} needs a name, as in {{"type": "function", "function": {{"name": "get_time"}}}}')
    if not isinstance(function.get("parameters"), dict | None):
        raise TypeError(f"the parameters of {where} must be a JSON schema")
    return tool


def _describe(where: str, function: Callable[..., Any]) -> Tool:
    """The schema that transformers makes of a function's type hints and docstring."""
    schemas = from_transformers("chat_template_utils", "a Python function as a tool")
    try:
        return schemas.get_json_schema(function if "Args:" in (function.__doc__ or "") else _documented(function))
    except (schemas.DocstringParsingException, schemas.TypeHintParsingException, NameError) as error:
        raise ValueError(f"{where} cannot be described to the model: {first_line(error)}") from None


def _documented(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers wants every argument described. In a docstring that describes none, their names have to do."""
    if not (names := inspect.signature(function).parameters) and function.__doc__:
        return function
    copy = functools.wraps(function)(lambda: None)
    copy.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    summary = inspect.getdoc(function) or function.__name__
    copy.__doc__ = f"{summary}\n\nArgs:\n" + "".join(f"    {name}: {name}\n" for name in names)
    return copy
