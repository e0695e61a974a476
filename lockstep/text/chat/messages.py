"""Checks a caller's messages, and copies them into the plain form that templates read."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Templates and clients differ in which they use.
MAX_DEPTH = 128
_SCALARS = frozenset({str, int, float, bool, type(None)})
_MEDIA = ("image", "audio", "video", "file")


def is_record(value: Any) -> bool:
    """Whether `value` can stand for a message, as a dict or an object from OpenAI's client can."""
    has_fields = dataclasses.is_dataclass(value) or hasattr(value, "model_dump")
    return isinstance(value, Mapping) or (has_fields and not isinstance(value, type))


def plain(name: str, value: Any, depth: int = 0) -> Any:
    """A deep copy that holds only data. As in transformers, a template gets no object whose methods it could call."""
    if type(value) in _SCALARS:
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {key: plain(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(name, item, depth + 1) for item in value)
    if is_record(value):
        return plain(name, value.model_dump() if hasattr(value, "model_dump") else dataclasses.asdict(value), depth)
    if isinstance(value, Enum):
        return plain(name, value.value, depth + 1)
    if getattr(value, "shape", None) == ():  # It is a scalar of NumPy's.
        return plain(name, value.item(), depth + 1)
    return next((kind(value) for kind in (str, int, float) if isinstance(value, kind)), f"<{type(value).__name__}>")


def read_messages(name: str, messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"{name} must be a list, not {type(messages).__name__}")
    if not messages:
        raise ValueError(f"{name} must not be empty")
    return [_read_message(f"{name}[{index}]", message) for index, message in enumerate(messages)]


def has_text_parts(message: Message) -> bool:
    content = message.get("content")
    if not isinstance(content, list | tuple) or (not content and message["role"] == "tool"):
        return False
    return all(
        isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str for part in content
    )


def text_of(message: Message, key: str = "content") -> str:
    """The text under `key`, with its parts joined. It is empty if there is other data there, or nothing."""
    if key == "content" and has_text_parts(message):
        return "".join(part["text"] for part in message[key])
    return message[key] if isinstance(message.get(key), str) else ""


def last_text_part(content: Any) -> int | None:
    """The index of the last part that has a text, if `content` is a list with one."""
    parts = enumerate(content if isinstance(content, list | tuple) else ())
    return max((index for index, part in parts if isinstance(part, dict) and "text" in part), default=None)


def _read_message(where: str, given: Any) -> Message:
    """As in transformers, a key that holds None is left out, and reasoning goes under the keys that templates read."""
    if not is_record(given):
        raise TypeError(f"{where} must be a dict with a role and content, not {type(given).__name__}")
    message = {key: value for key, value in plain(where, given).items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise ValueError(f'{where} needs a role, such as "user"')
    if (
        "content" not in message
        and message["role"] not in ("assistant", "tool")
        and not any(map(_is_data, message.values()))
    ):
        raise ValueError(f"{where} needs content")
    if _is_data(message.get("content")) and message["role"] != "tool":  # A tool's result may be any data.
        for part in message["content"]:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "text" and not isinstance(part.get("text"), str):
                raise ValueError(f'{where}: text parts must be like {{"type": "text", "text": "..."}}')
            if any(medium in str(kind) for medium in _MEDIA):
                raise ValueError(f"{where} has {kind} content, and Lockstep reads only text parts")
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _is_data(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)
