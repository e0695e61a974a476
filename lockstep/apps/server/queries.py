"""The bodies that clients send: checked once, and turned into the engine's prompts and settings."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lockstep import ArgumentError, Chat, PromptTooLongError, SamplingParams
from lockstep.apps.server.bodies import Body, Json, Many
from lockstep.apps.server.conversations import Conversation
from lockstep.apps.server.errors import ApiError, unsupported
from lockstep.apps.server.messages import Messages

MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20

LABELS = {
    "user", "safety_identifier", "metadata", "store", "service_tier", "storage_routing", "access_programs",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction", "verbosity",
}  # fmt: skip

Prompt = str | list[int] | Chat

# The fields that an argument of the engine may have come from, unless it has a field of its own name.
_SOURCES = {
    "prompt": ["prompt", "messages", "input"],
    "messages": ["messages", "input"],
    "json_schema": ["structured_outputs", "response_format", "text"],
    "adapter": ["model"],
} | {grammar: ["structured_outputs"] for grammar in ("regex", "choice", "grammar")}


class StreamOptions(Body):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    definition: Json = Field(default={}, alias="schema")
    strict: bool = True  # The schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" needs json_schema, and no other type takes it')
        return self

    @property
    def definition(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Body):
    definition: Json | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(default=None, fail_fast=True)
    grammar: str | None = None


class Addressed(Body):
    """A whole body, which may name a model."""

    model: str | None = None

    def refusal(self, error: Exception) -> ApiError:
        """The engine's complaint about this request, as a 400 that names the field."""
        param = str(error.param if isinstance(error, ArgumentError) else None)
        field = next((name for name in _SOURCES.get(param, [param]) if name in self.model_fields_set), None)
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        return ApiError(400, str(error), field, code)


class Query(Addressed):
    """What every route that generates takes. Where no bounds are given here, the engine checks its own."""

    ignored = LABELS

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

    # These fields are not part of OpenAI's protocol.
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    ignore_eos: bool = False
    stop_token_ids: Many[int] = []
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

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
        if self.prompt_logprobs is not None and self.stream:
            raise ApiError(400, "prompt_logprobs needs stream to be false", "prompt_logprobs")
        if self.format_schema is not None and self.structured_outputs.model_fields_set:
            raise ApiError(400, "give a JSON format or structured_outputs, not both", "structured_outputs")
        return self

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    @property
    def sequence_count(self) -> int:
        return self.n

    @property
    def format_schema(self) -> Json | None:
        return self.response_format.definition

    @property
    def token_limit(self) -> int | None:
        """The most new tokens, or None if the client names no limit."""
        raise NotImplementedError

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities at all."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    def sampling_params(self, adapter: str | None) -> SamplingParams:
        """A field goes to the engine as it is if `SamplingParams` has one of its name, unless it is converted here."""
        schema, outputs = self.format_schema, self.structured_outputs
        shared = Query.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        converted: Json = {
            "max_tokens": self.token_limit,
            "top_p": self.top_p or 1e-9,  # The protocol allows 0, which leaves the best token.
            "logit_bias": self.logit_bias or None,
            "top_logprobs": self.alternatives or 0,
            "json_schema": outputs.definition if schema is None else schema,
            "regex": outputs.regex,
            "choice": outputs.choice,
            "grammar": outputs.grammar,
            "adapter": adapter,
        }
        return SamplingParams(**{name: getattr(self, name) for name in shared} | converted)


class TextQuery(Query):
    lacking = {"suffix": ("",)}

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
            raise unsupported("a best_of other than n", "best_of")
        return self

    def prompts(self) -> list[Prompt]:
        return self.prompt

    @property
    def sequence_count(self) -> int:
        return len(self.prompt) * self.n

    @property
    def token_limit(self) -> int:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatQuery(Query, Conversation):
    lacking = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    }

    messages: Messages = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)  # This is the older name of `max_completion_tokens`.
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    def prompts(self) -> list[Prompt]:
        return [self.chat(self.messages)]

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
