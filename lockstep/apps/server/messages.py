"""Chat messages: from the form that clients send to the one that templates read, and calls on their way back."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator
from pydantic_core import from_json

from lockstep.apps.server.bodies import Body, Json, Lacking, Many, type_of
from lockstep.apps.server.errors import unsupported

# The types of part that hold text, in either protocol, each with the key that holds it.
_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text") | {
    "refusal": "refusal"
}


def read_content(content: Any, param: str, is_result: bool = False) -> Any:
    """A string or a list of plain text parts. A tool's result may also be any other JSON."""
    is_parts = isinstance(content, list) and (not is_result or all(map(type_of, content)))
    if is_parts:
        return [_read_part(part, param) for part in content] or ""
    if isinstance(content, str) or is_result:
        return content
    raise ValueError("must be a string or a list of text parts")


def text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _read_part(part: Any, param: str) -> Json:
    kind = type_of(part)
    if isinstance(kind, str) and kind not in _TEXT_KEYS:
        raise unsupported(f"{kind} content", param)
    if not isinstance(kind, str) or not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise ValueError('each part must be {"type": "text", "text": "..."}')
    return {"type": "text", "text": text}


class CalledFunction(Body):
    ignored = ("parsed_arguments",)

    name: str
    arguments: Any = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _read_json(cls, arguments: Any) -> Any:
        """Templates want a dict. A string that holds none is kept, so that the model sees what it wrote."""
        try:
            parsed = from_json(arguments or "{}") if isinstance(arguments, str) else None
        except ValueError:
            return arguments
        return parsed if isinstance(parsed, dict) else arguments


class Call(Body):
    ignored = ("index",)
    lacking = {"custom": ()}

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    ignored = ("annotations", "parsed")
    lacking: ClassVar[Lacking] = {"function_call": ([],), "audio": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = Field(default=None, validate_default=True)
    name: str | None = None
    tool_calls: Many[Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: Any = None

    @field_validator("content")
    @classmethod
    def _read_content(cls, content: Any, info: ValidationInfo) -> Any:
        role = info.data.get("role")
        if content is None and role not in ("assistant", "tool"):
            raise ValueError("is required")
        return "" if content is None else read_content(content, "messages", is_result=role == "tool")

    def for_template(self) -> Json:
        message: Json = {"role": self.role, "content": self.content}
        if self.content == "" and isinstance(self.refusal, str):
            message["content"] = self.refusal
        if self.name is not None:
            message["name"] = self.name
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump(exclude_none=True) for call in self.tool_calls]
        if reasoning := self.reasoning_content or self.reasoning:
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # Templates disagree about the key.
        return message


# Each message turns into a dict as soon as it is checked, so a long chat leaves the garbage collector little to scan.
Messages = Many[Annotated[Message, AfterValidator(Message.for_template)]]


def call_for_client(call: Json) -> Json:
    """A call of `Completion.message`, with its arguments as a JSON string."""
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
