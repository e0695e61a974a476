"""What a protocol must say for a reply to be written in it. The JSON is plain dicts, since each token makes some."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from lockstep import Chunk
from lockstep.apps.server.bodies import Json
from lockstep.apps.server.conversations import Conversation
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.logprobs import Tokens
from lockstep.apps.server.messages import call_for_client
from lockstep.apps.server.sequences import Sequences
from lockstep.apps.server.service import Service

# ASCII only: some clients also split lines at characters such as U+2028.
to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Writer(ABC):
    """Writes one reply: either `whole`, or as the server-sent events that the other methods return."""

    def __init__(self, service: Service, query: Any, sequences: Sequences) -> None:
        self._service, self._query, self._sequences = service, query, sequences
        self._model, self._created = query.model or service.model, int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The events that end a stream in place of those of `closing`, when its request fails."""


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def said(query: Conversation, tokens: Tokens) -> Json:
    """What `tokens` add to the assistant's message: any of `content`, `reasoning_content` and `tool_calls`."""
    if not query.parses:
        return {"content": tokens.text}
    parsed = tokens.delta if isinstance(tokens, Chunk) else tokens.message
    assert parsed is not None
    keys = ("content",) if query.include_reasoning is False else ("reasoning_content", "content")
    fields = {key: parsed[key] for key in keys if parsed.get(key)}
    if calls := parsed.get("tool_calls"):
        fields["tool_calls"] = list(map(call_for_client, calls))
    return fields
