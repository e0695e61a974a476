"""Writes a grammar in llguidance's dialect of Lark. An expression is a string, such as `"[" rule_3* "]"`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Part = dict[str, Any]  # It is one grammar as llguidance takes it: {"json_schema": ...} or {"lark_grammar": ...}.

MAX_PARTS_LENGTH = 1 << 24  # It counts characters. Each part repeats the definitions that it may refer to.
ANY_TEXT = "/(?s:.*)/"
# Left free, a model can spend all its tokens on white space. Keywords that cannot be enforced give warnings.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


def json_part(schema: Mapping[str, Any]) -> Part:
    own = schema.get("x-guidance")
    return {"json_schema": {**schema, "x-guidance": _JSON_OPTIONS | (own if isinstance(own, dict) else {})}}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL.


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """`marker_ids` has those of the `markers` that are tokens. Free text cannot hold these, nor special tokens."""

    def __init__(self, markers: Sequence[str], marker_ids: Mapping[str, int]) -> None:
        self._ids, self._rules, self._parts = marker_ids, list[str](), list[Part]()
        # The lexer never goes back. So text is cut where JSON would be, and a call can begin as an answer does.
        self._lexeme = re.compile("|".join([*map(re.escape, markers), r'"[^"]*"', "[:,] ", r"\w+", "."]), re.DOTALL)
        self.markers, self._length = markers, 0

    def rule(self, expression: str, attributes: str = "") -> str:
        """Give an expression a name, so that it is written only once."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        """Make one lexeme of an expression of strings and regexes."""
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def part(self, part: Part) -> str:
        self._length += len(repr(part))
        if self._length > MAX_PARTS_LENGTH:
            raise ValueError(f"the schemas make a grammar longer than its limit of {MAX_PARTS_LENGTH} characters")
        self._parts.append(part | {"name": f"part_{len(self._parts)}"})
        return self.rule(f"@{self._parts[-1]['name']}")

    def literal(self, text: str) -> str:
        lexemes = self._lexeme.findall(text)
        return " ".join(f"<[{self._ids[each]}]>" if each in self._ids else quoted(each) for each in lexemes)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Free text, and then a marker."""
        if marker in self._ids:
            return f"{text} {self.literal(marker)}"
        return self.rule(f"{text} {quoted(marker)}", "[lazy]")

    def first_marker(self, text: str) -> str:
        """The marker that `text` starts with, or nothing."""
        return next((marker for marker in self.markers if text.startswith(marker)), "")

    def finish(self, start: str) -> list[Part]:
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._parts]
