"""A checkpoint's chat templates, and the prompt that they make of a conversation."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.support.errors import CheckpointError, first_line
from lockstep.support.files import read_json, read_text
from lockstep.text.chat.conversation import Chat, continued_key
from lockstep.text.chat.messages import REASONING_KEYS, Message, has_text_parts, last_text_part, text_of

if TYPE_CHECKING:
    import jinja2

TEMPLATE_NAMES = ("default", "tool_use")  # Of a checkpoint's named templates, these are the ones that are used.
_CUT = "LOCKSTEP_CONTINUES_HERE"  # It is put after a text that is to be continued, to find its end in the prompt.


def find_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The sources of a checkpoint's templates by name, from any of the places where checkpoints keep them."""
    if (folder / "chat_template.jinja").exists():
        files = folder / "chat_template.jinja", folder / "additional_chat_templates" / "tool_use.jinja"
        return {name: read_text(file) for name, file in zip(TEMPLATE_NAMES, files, strict=True) if file.exists()}
    found = tokenizer_config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    named: dict[str, Any] = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(named.get(name), str | None) for name in TEMPLATE_NAMES):
        raise CheckpointError(f"{folder}: chat_template must be a string or a list of named templates")
    return {name: named[name] for name in TEMPLATE_NAMES if named.get(name)}


class ChatTemplate:
    """It is compiled on first use, so that programs which never chat do not import Jinja."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens
        self._knows_developer = bool(re.search("[\"']developer[\"']", source))
        self._part_readers: dict[str, bool] = {}

    def render(self, chat: Chat) -> str:
        """The conversation as text, ending where the model is to go on."""
        if chat.tools and "tools" not in self.source:
            warnings.warn("this model's chat template has no place for tools, so it will not see them", stacklevel=2)
        messages, key = list(map(self._adapted, chat.messages)), continued_key(chat)
        if key:
            messages[-1] = _with_cut(messages[-1], key)
        variables = {
            **(chat.chat_template_kwargs or {}),
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt and not key,
        }
        text = self._render_leniently(messages, variables)
        if not key:
            return text
        before, found, after = text.rpartition(_CUT)
        if not found:
            raise ValueError(f"the chat template leaves out the final message's {key}, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()  # A template that trims the cut trims the text.

    def _render_leniently(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Many templates fail unless each content is a string. They get a second try, with other data as JSON."""
        from lockstep.text.chat.sandbox import LimitError

        try:
            return self._run(messages, variables)
        except (CheckpointError, LimitError) as error:
            raise error if isinstance(error, CheckpointError) else ValueError(str(error)) from None
        except Exception as error:  # A template is a program, and can raise anything.
            with suppress(Exception):
                if (as_text := [message | {"content": _as_text(message)} for message in messages]) != messages:
                    return self._run(as_text, variables)
            raise ValueError(f"the chat template refused these messages: {first_line(error)}") from None

    def _run(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        from lockstep.text.chat.sandbox import run

        return run(self._compiled, {**self._special_tokens, "documents": None, **variables, "messages": messages})

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from lockstep.text.chat.sandbox import compile_template

        return compile_template(self.source)

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        if has_text_parts(message) and not self._reads_parts(message["role"]):
            message = message | {"content": text_of(message)}
        return message

    def _reads_parts(self, role: str) -> bool:
        """Whether the template, when it is tried, writes the texts of this role's parts and not their dicts."""
        role = role if role in ("system", "developer", "assistant", "tool") else "user"
        if role not in self._part_readers:
            text = ""
            with suppress(Exception):
                text = self._run(_trial(role), {"tools": None, "add_generation_prompt": False})
            self._part_readers[role] = "FIRST" in text and "SECOND" in text and not re.search("FIRST['\"]\\}", text)
        return self._part_readers[role]


def _trial(role: str) -> list[Message]:
    """The shortest conversation in which `role` speaks, in two parts."""
    message: Message = {
        "role": role,
        "content": [{"type": "text", "text": "FIRST"}, {"type": "text", "text": "SECOND"}],
    }
    question: Message = {"role": "user", "content": "?"}
    if role == "tool":
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        caller: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [question, caller, message | {"name": "f", "tool_call_id": call["id"]}]
    return {"user": [message], "assistant": [question, message]}.get(role, [message, question])


def _as_text(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, str) or has_text_parts(message):
        return text_of(message)
    return json.dumps(content, ensure_ascii=False)


def _with_cut(message: Message, key: str) -> Message:
    """The space after the cut shows whether the template trims this text."""
    if (index := last_text_part(message[key])) is not None:
        parts = list(message[key])
        parts[index] = parts[index] | {"text": f"{parts[index]['text']}{_CUT} "}
        return message | {key: parts}
    keys = [alias for alias in REASONING_KEYS if alias in message] if key in REASONING_KEYS else [key]
    return message | dict.fromkeys(keys, f"{message[key]}{_CUT} ")
