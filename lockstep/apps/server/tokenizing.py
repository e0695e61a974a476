"""vLLM's /tokenize and /detokenize. Each function takes a body and gives the response, and runs in a thread."""

from typing import Self

from fastapi import Response
from pydantic import Field, model_validator

from lockstep.apps.server.bodies import Json, Many
from lockstep.apps.server.conversations import Conversation
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.messages import Messages
from lockstep.apps.server.queries import Addressed
from lockstep.apps.server.service import Service
from lockstep.apps.server.writers import to_json


class TokenizeQuery(Addressed, Conversation):
    prompt: str | None = None
    messages: Messages = Field([], min_length=1)
    add_special_tokens: bool | None = None  # A string gets them unless this is false. A template writes its own.
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self

    def ids(self, service: Service) -> list[int]:
        engine, tokenizer = service.engine, service.tokenizer
        if self.prompt is None:
            ids = engine.encode(self.chat(self.messages))
            return [*tokenizer.prefix, *ids, *tokenizer.suffix] if self.add_special_tokens else ids
        if self.add_special_tokens is False:
            return tokenizer.encode(self.prompt, add_special_tokens=False)
        return engine.encode(self.prompt)


class DetokenizeQuery(Addressed):
    tokens: Many[int]


def tokenize(service: Service, body: bytes) -> Response:
    query = TokenizeQuery.parse(body)
    service.adapter_for(query.model)
    try:
        ids = (query.with_parsing() if service.parses_replies else query).ids(service)
    except (ValueError, TypeError) as error:
        raise query.refusal(error) from None
    names = [service.vocabulary.token(token_id).name for token_id in ids] if query.return_token_strs else None
    return _response({"count": len(ids), "max_model_len": service.max_seq_len, "tokens": ids, "token_strs": names})


def detokenize(service: Service, body: bytes) -> Response:
    query = DetokenizeQuery.parse(body)
    service.adapter_for(query.model)
    if query.tokens and not 0 <= min(query.tokens) <= max(query.tokens) < service.vocab_size:
        raise ApiError(400, f"tokens must be from 0 to {service.vocab_size - 1}", "tokens")
    try:
        return _response({"prompt": service.tokenizer.decode(query.tokens)})
    except ValueError as error:
        raise query.refusal(error) from None


def _response(reply: Json) -> Response:
    return Response(to_json(reply), media_type="application/json")
