"""The body of a request for a response."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WrapValidator, field_validator, model_validator

from lockstep.apps.server.bodies import Body, Json, Many
from lockstep.apps.server.conversations import Conversation, Effort, Function, check_tool
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.queries import LABELS, MAX_TOP_LOGPROBS, NamedSchema, Prompt, Query
from lockstep.apps.server.responses.items import Item, messages_of

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")


class FlatTool(Function):
    ignored = ("output_schema", "allowed_callers", "defer_loading", "async", "async_")

    type: Literal["function"]


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != ("definition" in self.model_fields_set):
            raise ValueError('the type "json_schema" needs schema, and no other type takes it')
        return self


class Text(Body):
    ignored = ("verbosity",)

    format: Format = Format()


class Reasoning(Body):
    ignored = ("summary", "generate_summary", "context", "mode")

    effort: Effort | None = None


class ResponsesQuery(Query, Conversation):
    ignored = LABELS - {"metadata"} | {"stream_options", "max_tool_calls"}  # That limit is for hosted tools only.
    lacking = {
        "truncation": ("disabled",),
        "context_management": ([],),
        "background": (False,),
        "n": (1,),
        **dict.fromkeys(("moderation", "image", "background_options"), ()),
        **dict.fromkeys(("response_format", "reasoning_effort", "return_token_ids", "prompt_logprobs"), ()),
    }

    input: Many[Item] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Many[Annotated[FlatTool, WrapValidator(check_tool)]] = []  # type: ignore[assignment]
    reasoning: Reasoning | None = None
    text: Text = Text()
    include: Many[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, data: Any) -> Any:
        for key in _STATEFUL:
            if isinstance(data, dict) and data.get(key):
                message = f"this server stores nothing, so it does not support {key}: send the whole input each time"
                raise ApiError(400, message, key, "unsupported_parameter")
        return data

    @field_validator("input", mode="before")
    @classmethod
    def _list_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        """The response repeats these fields, and a number such as 1e999 can be read but not written."""
        json.dumps([self.tools, self.tool_choice, self.metadata, self.format_schema], allow_nan=False)
        return self

    def prompts(self) -> list[Prompt]:
        return [self.chat(messages_of(self.instructions, self.input))]

    @property
    def parses(self) -> bool:
        return self.reasoning is not None or super().parses

    @property
    def effort(self) -> Effort | None:
        return self.reasoning.effort if self.reasoning else None

    @property
    def chat_tools(self) -> list[Any]:
        tools: list[Any] = self.tools
        functions = ({key: tool[key] for key in Function.model_fields if tool.get(key) is not None} for tool in tools)
        return [{"type": "function", "function": function} for function in functions]

    @property
    def format_schema(self) -> Json | None:
        wanted = self.text.format
        return {"text": None, "json_object": {"type": "object"}, "json_schema": wanted.definition}[wanted.type]

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None
