"""The bodies that clients send: checked once, and turned into the engine's prompts and settings."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from lockstep import SamplingParams
from lockstep.apps.server.errors import ApiError

MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20

Prompt = str | list[int] | list[dict[str, Any]]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    # The protocol's features that this server lacks, each with the values that do not ask for it.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        given = {key: value for key, value in data.items() if value is not None}  # Null asks for the default.
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key in cls.unsupported and value not in cls.unsupported[key]:
                raise ApiError(400, f"this server does not support {key}", key, "unsupported_parameter")
            if key not in cls.unsupported and key not in known:
                raise ApiError(400, f"unknown parameter: {key}", key, "unknown_parameter")
        return given


class StreamOptions(_Object):
    unsupported = {"include_obfuscation": (False,)}
    include_usage: bool = False


class NamedSchema(_Object):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # The schema is always enforced.


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" needs json_schema, and no other type takes it')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(_Object):
    definition: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None


class Query(_Object):
    """What both endpoints take. Where no bounds are given here, the engine checks its own."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: Any = ()
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Any] = {}
    response_format: ResponseFormat = ResponseFormat()
    user: str = ""

    # These fields are not part of OpenAI's protocol.
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], FailFast()] = []
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    return_token_ids: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(from_json(body, allow_inf_nan=False))
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
            message = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {message}", param or None) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_biases(cls, biases: Any) -> Any:
        if not isinstance(biases, dict) or not all(
            token.isdecimal() and type(bias) in (int, float) and abs(bias) <= 100 for token, bias in biases.items()
        ):
            raise ValueError("must map token ids to numbers from -100 to 100")
        return {int(token): bias for token, bias in biases.items()}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        if self.response_format.type != "text" and self.structured_outputs.model_fields_set:
            raise ApiError(400, "give response_format or structured_outputs, not both", "structured_outputs")
        return self

    @property
    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    @property
    def token_limit(self) -> int | None:
        """It is None if the client names no limit."""
        raise NotImplementedError

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities at all."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    def sampling_params(self) -> SamplingParams:
        """A field goes to the engine as it is if `SamplingParams` has one of its name, unless it is converted here."""
        schema = self.response_format.definition
        shared = Query.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        converted: dict[str, Any] = {
            "max_tokens": self.token_limit,
            "top_p": self.top_p or 1e-9,  # The protocol allows 0, which leaves the best token.
            "logit_bias": self.logit_bias or None,
            "top_logprobs": self.alternatives or 0,
            "json_schema": self.structured_outputs.definition if schema is None else schema,
            "regex": self.structured_outputs.regex,
        }
        return SamplingParams(**{name: getattr(self, name) for name in shared} | converted)

    def field_for(self, param: str | None) -> str | None:
        """The field of this query that an argument of the engine came from."""
        grammar = "response_format" if self.response_format.json_schema else "structured_outputs"
        names = {"prompt": ["prompt", "messages"], "json_schema": [grammar], "regex": [grammar]}.get(
            str(param), [param]
        )
        return next((name for name in names if name in self.model_fields_set), None)


class TextQuery(Query):
    unsupported = {"suffix": ("",)}

    prompt: list[Any]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[Any]:
        def is_ids(value: Any) -> bool:
            return isinstance(value, list) and set(map(type, value)) == {int}

        if isinstance(prompt, str) or is_ids(prompt):
            return [prompt]
        if isinstance(prompt, list) and prompt and all(isinstance(each, str) or is_ids(each) for each in prompt):
            return prompt
        raise ValueError("must be a string, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _refuse_best_of(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ApiError(400, "this server does not support a best_of other than n", "best_of", "unsupported_value")
        return self

    @property
    def prompts(self) -> list[Prompt]:
        return self.prompt

    @property
    def token_limit(self) -> int:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class Message(_Object):
    unsupported = dict.fromkeys(("tool_calls", "function_call", "audio", "refusal", "annotations"), ([],))

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_tool_results(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("role") in ("tool", "function"):
            raise ApiError(400, "this server does not support messages from tools", "messages", "unsupported_value")
        return data

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind not in ("text", None):
                raise ApiError(400, f"this server does not support {kind} content", "messages", "unsupported_value")
            if kind is None or not isinstance(part.get("text"), str):
                raise ValueError('each part must be {"type": "text", "text": "..."}')
        return "".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class ChatQuery(Query):
    unsupported = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "verbosity": ("medium",),
        **dict.fromkeys(("audio", "moderation", "prediction", "web_search_options"), ()),
        **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention"), ()),
    }

    messages: Annotated[list[Message], FailFast()] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)  # This is the older name of `max_completion_tokens`.
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    # These are labels, like `user`. They ask for nothing.
    metadata: dict[str, Any] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    @property
    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
