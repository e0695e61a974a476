"""The grammar of a call's arguments. llguidance knows JSON, so each other notation is built around JSON values."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

from lockstep.engine.tokens.grammars.lark import Lark, either, json_part, quoted
from lockstep.text.chat.formats import GEMMA_QUOTE, XML_KEY
from lockstep.text.chat.tools import Schema, argument_types, properties_of, resolved

_LABELS = {"title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$defs", "definitions"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_STRING = {"type", "enum", "const", "minLength", "maxLength", "pattern"}
_MAX_DEPTH = 6
_PYTHON_NAME = r"(?a)[A-Za-z_]\w*([-.]\w+)*"
_GEMMA_TEXT = r"/[^\x01\x02]*/"  # transformers' parser keeps these two characters for itself.


class Arguments:
    """Each notation of `ReplyFormat.arguments` is a method here."""

    def __init__(self, lark: Lark, function: dict[str, Any]) -> None:
        self._lark, self._name, parameters = lark, function["name"], function.get("parameters") or {}
        parameters = resolved(parameters, parameters)
        if parameters.get("type", "object") != "object":
            raise ValueError(f'the parameters of {self._name} must have the type "object"')
        # A model that may add arguments of its own tends to go on adding them.
        closed = {"additionalProperties": False} if "properties" in parameters or not parameters else {}
        self._root: Schema = {"type": "object"} | closed | parameters
        self._root.pop("$id", None)  # It would change what the references mean, once `_json` has moved the schema.
        if closed:
            self._root["properties"] = _with_required(parameters)
        self._gemma_rules: dict[tuple[str, int], str] = {}

    def json(self) -> str:
        return self._lark.part(json_part(self._root))

    def python(self) -> str:
        """As in `city="Oslo", days=2`."""
        self._warn_beyond(self._root, _OBJECT)
        self._check_names([self._name, *_with_required(self._root)], _PYTHON_NAME)
        return self._members(self._root, lambda key, each: f"{self._lark.literal(f'{key}=')} {self._json(each)}", ", ")

    def xml(self) -> str:
        """As in `<parameter=city>⏎Oslo⏎</parameter>⏎`. A string stands bare, and any other value is JSON."""
        self._warn_beyond(self._root, _OBJECT)
        self._check_names(_with_required(self._root), XML_KEY)
        lark, types = self._lark, argument_types(self._root)

        def parameter(key: str, schema: Any) -> str:
            kinds, end = types.get(key, ["string"]), lark.literal("\n</parameter>")
            options = self._options(schema)
            values = [self._bare_string(option) for option in options if "string" in kinds and _may_be_string(option)]
            if others := [kind for kind in kinds if kind != "string"]:
                values.append(f"{self._json({'allOf': [schema, {'type': others}]})} {end}")
            values = values or [f"{self._json(schema)} {end}"]  # llguidance then says what is wrong with the schema.
            return " ".join([lark.literal(f"<parameter={key}>\n"), either(values), lark.literal("\n")])

        return self._members(self._root, parameter, "")

    def gemma(self) -> str:
        """As in `{city:<|"|>Oslo<|"|>,days:2}`."""
        return self._gemma(self._root, 0)

    def _gemma(self, given: Any, depth: int) -> str:
        """A schema that refers to itself gets one rule for each depth, not one for each path."""
        if (key := (repr(given), depth)) not in self._gemma_rules:
            self._gemma_rules[key] = self._lark.rule(self._gemma_value(given, depth))
        return self._gemma_rules[key]

    def _gemma_value(self, given: Any, depth: int) -> str:
        """The parser also takes JSON here, which therefore stands for any schema that is not plain."""
        lark, schema, quote = self._lark, resolved(given, self._root), self._lark.literal(GEMMA_QUOTE)
        kind, keywords = schema.get("type"), schema.keys() - _LABELS
        if depth > _MAX_DEPTH:
            return self._json(given)
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
            return either(self._gemma(option, depth + 1) for option in schema["anyOf"])
        if kind == "string" and keywords == {"type"}:
            return f"{quote} {lark.until(GEMMA_QUOTE, _GEMMA_TEXT)}"
        if kind == "string" and keywords == {"type", "enum"} and (values := _strings(schema)):
            return f"{quote} {either(map(quoted, values))} {quote}"
        if kind == "array" and keywords == {"type", "items"}:
            item = self._gemma(schema["items"], depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object" and keywords <= _OBJECT and "properties" in schema:

            def member(key: str, value: Any) -> str:
                spelled = key if re.fullmatch(r"\w+", key) else quoted(key)
                return f"{lark.literal(f'{spelled}:')} {self._gemma(value, depth + 1)}"

            return f'"{{" {self._members(schema, member, ",", sorted)} "}}"'  # Gemma's template sorts the keys.
        return self._json(given)

    def _members(
        self, schema: Schema, write: Callable[[str, Any], str], separator: str,
        order: Callable[[Iterable[str]], list[str]] = list,
    ) -> str:  # fmt: skip
        """An object's properties in order. `first` is any valid run of the later ones, and `rest` follows another."""
        lark, required = self._lark, _required(schema)
        properties = _with_required(schema)
        first = rest = ""
        for key in reversed(order(properties)):
            member = lark.rule(write(key, properties[key]))
            first = lark.rule(f"{member} {rest}" if key in required or not first else f"{member} {rest} | {first}")
            rest = lark.rule(f"({lark.literal(separator)} {member}){'' if key in required else '?'} {rest}")
        return first if required or not first else f"{first}?"

    def _options(self, given: Any) -> list[Schema]:
        schema = resolved(given, self._root)
        options = schema.get("anyOf") or schema.get("oneOf")
        return [resolved(option, self._root) for option in options] if isinstance(options, list) else [schema]

    def _bare_string(self, schema: Schema) -> str:
        """A string and the tag that ends it."""
        self._warn_beyond(schema, _STRING)
        lark, end = self._lark, "\n</parameter>"
        if values := _strings(schema):
            return lark.terminal(f"{either(map(quoted, values))} {quoted(end)}")
        if not schema.keys() & {"minLength", "maxLength", "pattern"}:
            return lark.until("</parameter>")
        length = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        text = lark.terminal(f"{length} & {_searching(str(schema.get('pattern', '')))} & ~{_searching('</parameter>')}")
        return lark.terminal(f"{text} {quoted(end)}")

    def _json(self, schema: Any) -> str:
        """A part of the schema, as a grammar of its own. If it has references, the whole comes along for them."""
        whole = {"$defs": {"whole": self._root}} if "$ref" in repr(schema) else {}
        moved = json.dumps({"allOf": [schema]} | whole).replace('"$ref": "#', '"$ref": "#/$defs/whole')
        return self._lark.part(json_part(json.loads(moved)))

    def _check_names(self, names: Iterable[str], pattern: str) -> None:
        for name in names:
            if not re.fullmatch(pattern, str(name)):
                raise ValueError(f"in calls of {self._name}, this model's format cannot write the name {name!r}")

    def _warn_beyond(self, schema: Schema, enforced: Collection[str]) -> None:
        if others := sorted(schema.keys() - _LABELS - set(enforced)):
            warnings.warn(f"in calls of {self._name}, this model's format cannot enforce {others}", stacklevel=2)


def _required(schema: Schema) -> list[str]:
    return list(map(str, schema["required"])) if isinstance(schema.get("required"), list) else []


def _with_required(schema: Schema) -> dict[str, Any]:
    """The properties, and after them any that are required but not described."""
    return properties_of(schema) | {key: {} for key in _required(schema) if key not in properties_of(schema)}


def _strings(schema: Schema) -> list[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []


def _may_be_string(schema: Schema) -> bool:
    return "string" in argument_types({"properties": {"": schema}})[""]


def _searching(pattern: str) -> str:
    """A regex for the texts in which a JSON schema's `pattern` is found."""
    units = re.findall(r"\\.|.", pattern, re.DOTALL)  # Each is a character, or an escape such as `\$`.
    starts, ends = units[:1] == ["^"], units[-1:] == ["$"]
    before, after = ("" if anchored else "(?s:.*)" for anchored in (starts, ends))
    inner = "".join(r"\/" if unit == "/" else unit for unit in units[starts : len(units) - ends])
    return f"/{before}(?:{inner}){after}/"
