"""What a server's requests share: the engine, the limits and the metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lockstep import Engine, Tokenizer
from lockstep.apps.server.bodies import Json
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.logprobs import Vocabulary
from lockstep.apps.server.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The server's settings. docs/server.md describes each field."""

    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 << 20
    max_queue: int = 256
    drain_seconds: int = 30
    parse_replies: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise ValueError("the API key must not be empty, or begin or end with white space")
        for name, least in (("max_body_bytes", 1), ("max_queue", 0), ("drain_seconds", 0)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}, not {getattr(self, name)}")


class Service:
    """What the server's requests share. Only the event loop changes it."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        stats = engine.stats()
        self.engine, self.metrics, self.vocabulary = engine, Metrics(engine), Vocabulary(engine)
        self.model: str = settings.served_model_name or stats["model"]
        self.max_seq_len: int = stats["max_seq_len"]
        self.vocab_size: int = stats["vocab_size"]
        self.parses_replies = settings.parse_replies
        self._admitted, self._capacity = 0, stats["max_batch"] + settings.max_queue
        self._created = int(time.time())
        self.metrics.admitted.set_function(lambda: self._admitted)
        if self.model in stats["adapters"]:
            raise ValueError(f"an adapter cannot have the model's own name, {self.model!r}")
        if settings.parse_replies:
            self.tokenizer.require_reply_parser()

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise ValueError("this model has no tokenizer")
        return self.engine.tokenizer

    @property
    def event_interval(self) -> float:
        """The seconds for which a stream gathers tokens into one event: none when it is alone, and 0.1 at most.

        Sending and reading an event takes a core from the engine, whose other threads then wait for it.
        """
        return min(0.01 * (self._admitted - 1), 0.1)

    def model_names(self) -> list[str]:
        """The model's name, and then those of the adapters that the engine has now."""
        return [self.model, *self.engine.stats()["adapters"]]

    def adapter_for(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the model itself."""
        if name in (None, self.model):
            return None
        if name not in (names := self.model_names()):
            message = f"there is no model {name!r} here, only {', '.join(map(repr, names))}"
            raise ApiError(404, message, "model", "model_not_found")
        return name

    def card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "lockstep",
            "max_model_len": self.max_seq_len,
            "parent": self.adapter_for(name) and self.model,
        }

    @contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        if sequences > self._capacity:  # Trying again would not help.
            raise ApiError(400, f"the request asks for {sequences} completions, and the limit is {self._capacity}", "n")
        if self._admitted + sequences > self._capacity:
            raise ApiError(429, "the queue is full: try again shortly", code="rate_limit_exceeded")
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences
