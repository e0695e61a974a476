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
from lockstep.text.chat.hidden_calls import as_written, has_calls, hidden_format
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
        variables = {
            **(chat.chat_template_kwargs or {}),
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt and not key,
        }
        messages = self._with_calls_restored(chat, messages, variables)
        if key:
            messages[-1] = _with_cut(messages[-1], key)
        text = self._render_leniently(messages, variables)
        if not key:
            return text
        before, found, after = text.rpartition(_CUT)
        if not found:
            raise ValueError(f"the chat template leaves out the final message's {key}, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()  # A template that trims the cut trims the text.

    def _with_calls_restored(self, chat: Chat, messages: list[Message], variables: Mapping[str, Any]) -> list[Message]:
        if not (any(map(has_calls, messages)) and (form := hidden_format(self.source))):
            return messages
        if not chat.restore_calls:
            warnings.warn("this model's chat template leaves out tool_calls: set restore_calls in Chat", stacklevel=2)
            return messages
        # With thinking off, the template begins each turn with an empty thought. A system message can switch it off.
        system = [first for first in messages[:1] if first["role"] == "system"]
        trial = [*system, {"role": "user", "content": "?"}, {"role": "assistant", "content": _CUT}]
        before = self._render_leniently(trial, variables).rpartition(_CUT)[0]
        thinks = form.reasoning[0] in self.source and not before.rstrip().endswith(form.reasoning[1])
        return [as_written(message, form, thinks) if has_calls(message) else message for message in messages]

    def _render_leniently(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """A template that fails gets a second try, with simpler messages."""
        from lockstep.text.chat.sandbox import LimitError

        try:
            return self._run(messages, variables)
        except (CheckpointError, LimitError):
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            with suppress(Exception):
                if (simpler := list(map(_simplified, messages))) != messages:
                    return self._run(simpler, variables)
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


def _simplified(message: Message) -> Message:
    """Many templates take only strings as content. That of gpt-oss refuses `thinking` beside content and calls."""
    content = message.get("content", "")
    is_text = isinstance(content, str) or has_text_parts(message)
    text = text_of(message) if is_text else json.dumps(content, ensure_ascii=False)
    kept = {key: value for key, value in message.items() if not (key == "thinking" and text and has_calls(message))}
    return kept | {"content": text}


def _with_cut(message: Message, key: str) -> Message:
    """The space after the cut shows whether the template trims this text."""
    if (index := last_text_part(message[key])) is not None:
        parts = list(message[key])
        parts[index] = parts[index] | {"text": f"{parts[index]['text']}{_CUT} "}
        return message | {key: parts}
    keys = [alias for alias in REASONING_KEYS if alias in message] if key in REASONING_KEYS else [key]
    return message | dict.fromkeys(keys, f"{message[key]}{_CUT} ")
