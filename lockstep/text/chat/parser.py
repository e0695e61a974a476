"""Turns a reply into the pieces of a message, as it arrives.

transformers' parser finds the regions of a reply, and here it gives them all as raw text. A region of calls is parsed
once it has closed, on its own, so that a malformed one spoils nothing and can become content.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from lockstep.support.errors import CheckpointError, first_line
from lockstep.text.chat.calls import BLUNT, read_calls
from lockstep.text.chat.extra import from_transformers
from lockstep.text.chat.formats import Field
from lockstep.text.chat.messages import REASONING_KEYS
from lockstep.text.chat.reading import Reading, checked_fields
from lockstep.text.detokenizer import Part

Piece = tuple[str, Any]  # It has a key of the message, and text or a call to add there.


class ReplyParser:
    def __init__(self, reading: Reading) -> None:
        self._reading, fields = reading, checked_fields(reading.fields)
        self._call_field = fields.get("tool_calls") if reading.functions else None
        parsing = from_transformers("chat_parsing", "a parsed reply")
        try:
            regions = {name: _as_text(field) for name, field in fields.items() if name != "tool_calls"}
            if self._call_field:
                regions["tool_calls"] = _with_tags(self._call_field)
            # The field without an opener takes what lies between the other regions.
            self._rest = next((name for name, field in regions.items() if not _pattern(field, "open")), "the rest")
            template = {"start_anchor_pattern": r"\A", "fields": {self._rest: {}} | regions}
            self._parser = parsing.ResponseParser(template, prefix=reading.opening)
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"the checkpoint's response_template is not valid: {first_line(error)}") from None

        self._prose = {"content": _Prose(), "reasoning_content": _Prose()}
        self._tail = ""  # This is the latest text of ordinary tokens, in which a tag may have begun.
        self._stop = ""  # The token that ended the reply may close a region, but is never a part of one.
        # The parser holds back the end of the opening if that may be the start of a tag. It is not new text.
        released = "".join(event.get("text", "") for event in self._parser.initial_events)
        self._opening = opening = reading.opening
        self._repeated = opening.removeprefix(released) if opening.startswith(released) else ""

    def feed(self, parts: Iterable[Part]) -> list[Piece]:
        return [piece for part in parts for piece in self._pieces(self._parser.feed(self._spell(part)))]

    def finish(self) -> list[Piece]:
        pieces = list(self._pieces(self._parser.finalize()[1], last=True))
        return [*pieces, ("content", self._prose["content"].finish())]

    def _spell(self, part: Part) -> str:
        """What the parser sees. A tag's own token is spelled out, and a tag made of other tokens is blunted."""
        if part.token in self._reading.tokens:
            self._tail, self._stop = "", part.text if part.stops else ""
            return part.text
        text = part.text if part.shown else ""
        whole = self._tail + text
        tags = [tag for tag in self._reading.tokens.values() if tag in whole]
        ends = {match.end() - 1 - len(self._tail) for tag in tags for match in re.finditer(re.escape(tag), whole)}
        self._tail = whole[-64:]
        return "".join(BLUNT * (index in ends) + letter for index, letter in enumerate(text)) if ends else text

    def _pieces(self, events: list[dict[str, Any]], last: bool = False) -> Iterator[Piece]:
        for event in events:
            kind, name = event["type"], event["field"]
            key = "reasoning_content" if name in REASONING_KEYS else "content"
            if name == "tool_calls":
                if kind == "region_close":
                    yield from self._calls(**event["value"])
            elif kind == "region_chunk":
                text, self._repeated = event["text"].removeprefix(self._repeated).removesuffix(self._stop), ""
                yield key, self._prose[key].add(text)
            elif name != self._rest and not (last and kind == "region_close"):
                self._repeated = ""
                for prose in self._prose.values():
                    prose.meet_tag()

    def _calls(self, opener: str, body: str, closer: str) -> Iterator[Piece]:
        assert self._call_field
        text = opener + (body + closer if closer else body.removesuffix(self._stop))
        content, self._repeated = self._prose["content"], ""
        opening, self._opening = self._opening, ""
        if opening.endswith(text):  # The prompt held this call, and the parser was waiting to see that it had ended.
            return
        # JSON shows by itself whether it is whole, but a list of XML tags does not.
        cut_short = not closer and self._call_field.get("content") == "xml-inline"
        if calls := [] if cut_short else read_calls(text, self._call_field, self._reading.functions):
            content.meet_tag()
            yield from (("tool_calls", call) for call in calls)
        else:
            yield "content", content.add(text.removesuffix(self._stop))


class _Prose:
    """Passes text on, but for the white space between a tag and its start or end. A reply without tags is unchanged."""

    def __init__(self) -> None:
        self._space, self._begun, self._at_tag = "", False, False

    def add(self, text: str) -> str:
        text = text.replace(BLUNT, "")
        if self._at_tag and (self._space or not self._begun):
            text = text.lstrip()
        if not text.strip():
            self._space += text
            return ""
        shown, self._space = self._space + text.rstrip(), text[len(text.rstrip()) :]
        self._begun, self._at_tag = True, False
        return shown

    def meet_tag(self) -> None:
        self._at_tag, self._space = True, self._space * self._begun

    def finish(self) -> str:
        return "" if self._at_tag else self._space


def _as_text(field: Field) -> Field:
    """The same region, with nothing parsed or captured."""
    edges = {key: field[key] for key in ("open", "close", "open_pattern", "close_pattern") if key in field}
    return edges | {"transform": "{content}"}


def _with_tags(field: Field) -> Field:
    """The same region, whose value is its raw text and that of its tags."""
    closer = _pattern(field, "close")
    return {
        "open_pattern": f"(?P<opener>{_pattern(field, 'open')})(?P<closer>)",
        **({"close_pattern": f"(?P<closer>{closer})"} if closer else {}),
        "content_args": {"strip": False},
        "transform": {"opener": "{opener}", "body": "{content}", "closer": "{closer}"},
    }


def _pattern(field: Field, edge: str) -> str:
    literals = field.get(edge, [])
    longest_first = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return field.get(f"{edge}_pattern") or "|".join(map(re.escape, longest_first))
