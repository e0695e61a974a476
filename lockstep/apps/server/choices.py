"""One choice of a reply, streamed or whole. These are plain dicts, because some are made for every token."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from lockstep import Chunk
from lockstep.apps.server import logprobs
from lockstep.apps.server.logprobs import Cursor, Vocabulary
from lockstep.apps.server.queries import Query

Json = dict[str, Any]


@dataclass(frozen=True)
class Echo:
    """A prompt that is sent back before its completion."""

    text: str = ""
    logprobs: dict[str, list[Any]] | None = None


class Choice(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    piece_object: ClassVar[str]

    def __init__(self, index: int, query: Query, vocabulary: Vocabulary, echo: Echo) -> None:
        self._index, self._vocabulary, self._echo = index, vocabulary, echo
        self._wants_logprobs, self._wants_ids = query.alternatives is not None, query.return_token_ids
        self._cursor = Cursor(len(echo.text))

    @abstractmethod
    def opening(self) -> Json | None:
        """What a stream sends before the first token."""

    @abstractmethod
    def piece(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def whole(self, chunk: Chunk) -> Json: ...

    def shows(self, chunk: Chunk) -> bool:
        """False for a token whose text is held back, unless more than text was asked for."""
        return bool(chunk.text or chunk.completion or self._wants_logprobs or self._wants_ids)

    def _frame(self, chunk: Chunk | None, **fields: Any) -> Json:
        choice = {"index": self._index, **fields, "finish_reason": chunk and chunk.finish_reason}
        if chunk and self._wants_ids:
            choice["token_ids"] = chunk.token_ids
            if chunk.completion:
                choice["prompt_token_ids"] = chunk.completion.prompt_token_ids
        return choice


class TextChoice(Choice):
    id_prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"

    def opening(self) -> Json | None:
        echo = self._echo
        return self._frame(None, text=echo.text, logprobs=echo.logprobs) if echo.text or echo.logprobs else None

    def piece(self, chunk: Chunk) -> Json:
        return self._frame(chunk, text=chunk.text, logprobs=self._logprobs(chunk))

    def whole(self, chunk: Chunk) -> Json:
        scored = self._logprobs(chunk)
        if scored and self._echo.logprobs:
            scored = {key: values + scored[key] for key, values in self._echo.logprobs.items()}
        return self._frame(chunk, text=self._echo.text + chunk.text, logprobs=scored)

    def _logprobs(self, chunk: Chunk) -> dict[str, list[Any]] | None:
        if not self._wants_logprobs:
            return None
        tokens = map(self._vocabulary.token, chunk.token_ids)
        offsets = [self._cursor.advance(b"" if token.special else token.data) for token in tokens]
        return logprobs.for_text(self._vocabulary, chunk, offsets)


class ChatChoice(Choice):
    id_prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Json:
        return self._frame(None, delta={"role": "assistant", "content": ""}, logprobs=None)

    def piece(self, chunk: Chunk) -> Json:
        return self._frame(chunk, delta={"content": chunk.text}, logprobs=self._logprobs(chunk))

    def whole(self, chunk: Chunk) -> Json:
        message = {"role": "assistant", "content": chunk.text, "refusal": None}
        return self._frame(chunk, message=message, logprobs=self._logprobs(chunk))

    def _logprobs(self, chunk: Chunk) -> Json | None:
        return logprobs.for_chat(self._vocabulary, chunk) if self._wants_logprobs else None
