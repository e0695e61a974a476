"""Input items, and the chat messages that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator, field_validator

from lockstep.apps.server.bodies import Body, Json, type_of
from lockstep.apps.server.errors import unsupported
from lockstep.apps.server.messages import Message, read_content, text_of


class _Item(Body):
    ignored = ("type", "id", "status", "phase", "encrypted_content", "parsed_arguments", "caller", "async", "async_")

    def message(self) -> Json:
        """The item as a message of chat completions, or as a part of one."""
        raise NotImplementedError


class _Said(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any

    @field_validator("content")
    @classmethod
    def _read_content(cls, content: Any) -> Any:
        return read_content(content, "input")

    def message(self) -> Json:
        return {"role": self.role, "content": self.content}


class _Reasoning(_Item):
    summary: Any = ""
    content: Any = ""

    @field_validator("summary", "content")
    @classmethod
    def _read_text(cls, parts: Any) -> str:
        return text_of(read_content(parts, "input"))

    def message(self) -> Json:
        return {"role": "assistant", "reasoning_content": self.content or self.summary}


class _Call(_Item):
    call_id: str
    name: str
    arguments: str

    def message(self) -> Json:
        call = {"id": self.call_id, "function": {"name": self.name, "arguments": self.arguments}}
        return {"role": "assistant", "tool_calls": [call]}


class _CallOutput(_Item):
    call_id: str
    output: Any
    name: str | None = None

    @field_validator("output")
    @classmethod
    def _read_output(cls, output: Any) -> Any:
        return read_content(output, "input", is_result=True)

    def message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": self.output, "name": self.name}


_KINDS: dict[str, type[_Item]] = {
    "message": _Said,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _CallOutput,
}


def _read_item(item: Any) -> Json:
    kind = str(type_of(item) or "message")
    if kind not in _KINDS:
        raise unsupported(f"{kind} items", "input")
    return _KINDS[kind].model_validate(item).message()


Item = Annotated[Json, PlainValidator(_read_item)]


def messages_of(instructions: str | None, items: list[Json]) -> list[Json]:
    """An assistant's turn is several items but one message. So are the instructions, as templates read only one."""
    leading = next((at for at, item in enumerate(items) if item["role"] not in ("system", "developer")), len(items))
    system: list[Json] = ([{"role": "system", "content": instructions}] if instructions else []) + items[:leading]
    messages = [system[0] | {"content": "\n\n".join(text_of(each["content"]) for each in system)}] if system else []
    for item in items[leading:]:
        if item.get("reasoning_content") == "":  # It has only the encrypted reasoning of another server.
            continue
        if not (messages and _continues(messages[-1], item)):
            messages.append(item | {"tool_calls": list(item.get("tool_calls", ()))})
        elif "tool_calls" in item:
            messages[-1]["tool_calls"] += item["tool_calls"]
        else:
            messages[-1] |= item
    return [Message.model_validate(message).for_template() for message in messages]


def _continues(message: Json, item: Json) -> bool:
    """A turn has its reasoning first, and then one content and any number of calls."""
    if not message["role"] == item["role"] == "assistant" or "reasoning_content" in item:
        return False
    return "tool_calls" in item or "content" not in message
