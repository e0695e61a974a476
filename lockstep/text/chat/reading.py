"""What is known of a reply before it is written: its format, its tools, and what the prompt has begun of it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.support.errors import CheckpointError
from lockstep.text.chat.conversation import Chat, continued_key, grammar_follows_format, offered_functions
from lockstep.text.chat.formats import Field, ReplyFormat, detect_format
from lockstep.text.chat.messages import REASONING_KEYS, text_of
from lockstep.text.vocabularies.base import Vocabulary


@dataclass(frozen=True)
class Reading:
    """How to parse one request's replies. It is plain data, so a completion that holds it can be pickled."""

    fields: Any  # These are the `fields` of a response template.
    tokens: Mapping[int, str]  # The tags that are tokens, by id.
    functions: list[dict[str, Any]]  # The functions that may be called.
    opening: str  # The start of the reply, which the prompt has already written.


class Dialect:
    """The format of one model's replies. `shipped` is the checkpoint's own `response_template`, if it has one."""

    def __init__(self, template: str, vocabulary: Vocabulary, shipped: Any) -> None:
        self.format: ReplyFormat = detect_format(template, lambda sign: vocabulary.token_id(sign) is not None)
        ids = {marker: vocabulary.token_id(marker) for marker in self.format.markers}
        self.marker_ids = {marker: token for marker, token in ids.items() if token is not None}
        opener = next(marker for marker in self.format.markers if self.format.reasoning[0].startswith(marker))
        self.reasons = opener in self.marker_ids or opener in template

        self._tokens = {token: marker for marker, token in self.marker_ids.items()}
        self._shipped = _fields_of(shipped) if isinstance(shipped, dict) else shipped
        patterns = json.dumps(self._shipped, ensure_ascii=False).replace("\\", "")
        self._ships_opener = opener in patterns
        special = vocabulary.special if shipped else ()
        spellings = {token: vocabulary.token_bytes(token, first=False).decode(errors="replace") for token in special}
        self._shipped_tokens = {
            token: spelling for token, spelling in (self._tokens | spellings).items() if spelling in patterns
        }

    def reading(self, chat: Chat, prompt: str, constrained: bool) -> Reading:
        """A grammar writes our format, so a `constrained` reply is read by that one, whatever the checkpoint ships."""
        functions = offered_functions(chat)
        if constrained or self._shipped is None:
            fields = self.format.exact_fields() if constrained else self.format.fields
            only_answer = constrained and not grammar_follows_format(chat)
            return Reading(fields, self._tokens, functions, "" if only_answer else self._opening(chat, prompt, fields))
        opening = self._opening(chat, prompt, self._shipped)
        if not self._ships_opener:  # Such a template takes the tag for a part of the prompt.
            opening = opening.removeprefix(self.format.reasoning[0])
        return Reading(self._shipped, self._shipped_tokens, functions, opening)

    def _opening(self, chat: Chat, prompt: str, fields: Any) -> str:
        """Only the assistant's own text and a tag at the very end count, so that no user or tool can begin a call."""
        opener, closer = self.format.reasoning
        final, key = chat.messages[-1], continued_key(chat)
        if key in REASONING_KEYS:
            return opener
        if key and final["role"] == "assistant" and (begun := text_of(final, key)):
            return self.format.answer + begun
        if key and final["role"] != "assistant":
            return ""
        end = prompt[-256:].rstrip()
        for tag in (opener, *_reasoning_openers(fields)):
            if end.endswith(tag.rstrip()):
                return tag
        if self.format.answer:  # Here the reasoning ends as any message does, and so as every prompt does.
            return self.format.answer if key else ""
        return opener + closer if end.endswith(closer) else ""


def checked_fields(fields: Any) -> dict[str, Field]:
    if not _are_fields(fields):
        raise CheckpointError("the checkpoint's response_template is not valid: it needs a dict of fields")
    return fields


def _are_fields(fields: Any) -> bool:
    return isinstance(fields, dict) and bool(fields) and all(isinstance(field, dict) for field in fields.values())


def _fields_of(shipped: dict[str, Any]) -> Any:
    """If no field takes the text between regions, it is kept as content, less the anchor that starts each message."""
    fields = shipped.get("fields", ())
    if not _are_fields(fields) or not all("open" in field or "open_pattern" in field for field in fields.values()):
        return fields
    edges = {"close": "start_anchor", "close_pattern": "start_anchor_pattern"}
    return fields | {"the rest": {edge: shipped[anchor] for edge, anchor in edges.items() if anchor in shipped}}


def _reasoning_openers(fields: Any) -> list[str]:
    found = [fields[key].get("open") for key in REASONING_KEYS if key in fields] if _are_fields(fields) else []
    return [opener for opener in found if isinstance(opener, str)]
