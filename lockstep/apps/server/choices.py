"""The replies of /v1/completions and /v1/chat/completions, which are lists of choices."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

from lockstep import Chunk, Completion
from lockstep.apps.server import logprobs
from lockstep.apps.server.bodies import Json
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.logprobs import Cursor, Tokens
from lockstep.apps.server.queries import ChatQuery, Query
from lockstep.apps.server.writers import Writer, new_id, said, to_json

_DONE = "data: [DONE]\n\n"


class _ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    piece_object: ClassVar[str]
    _query: Query

    def whole(self) -> Json:
        choices = [self._whole_choice(*entry) for entry in sorted(self._sequences.completions.items())]
        return self._head | {"choices": choices, "usage": self._usage()}

    def closing(self) -> str:
        wants_usage = self._query.stream_options.include_usage
        return (_event(self._head | {"choices": [], "usage": self._usage()}) if wants_usage else "") + _DONE

    def failure(self, error: ApiError) -> str:
        return _event(error.body()) + _DONE

    @abstractmethod
    def _whole_choice(self, index: int, completion: Completion) -> Json: ...

    @cached_property
    def _head(self) -> Json:
        kind = self.piece_object if self._query.stream else self.whole_object
        head: Json = {"id": new_id(self.id_prefix), "object": kind, "created": self._created, "model": self._model}
        return head | ({"usage": None} if self._query.stream_options.include_usage else {})

    def _usage(self) -> Json:
        prompt, cached, new = self._sequences.usage()
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _choice(self, index: int, tokens: Tokens | None, **fields: Any) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": tokens and tokens.finish_reason} | fields
        if tokens and self._query.return_token_ids:
            choice["token_ids"] = tokens.token_ids
            if tokens.finish_reason:
                choice["prompt_token_ids"] = self._sequences.completions[index].prompt_token_ids
        return choice

    def _pieces(self, choices: Iterable[Json]) -> str:
        return "".join(_event(self._head | {"choices": [choice]}) for choice in choices)

    def _shows_without_text(self, chunk: Chunk) -> bool:
        """A token whose text is held back gets no event, unless more than text was asked for."""
        return bool(chunk.completion or self._query.alternatives is not None or self._query.return_token_ids)


def _event(data: Json) -> str:
    return f"data: {to_json(data)}\n\n"


class TextWriter(_ChoicesWriter):
    id_prefix, whole_object, piece_object = "cmpl-", "text_completion", "text_completion"

    def opening(self) -> str:
        return self._pieces(
            self._choice(index, None, text=echo.text, logprobs=echo.logprobs)
            for index, echo in enumerate(self._sequences.echoes)
            if echo.text or echo.logprobs
        )

    def events(self, index: int, chunk: Chunk) -> str:
        if not (chunk.text or self._shows_without_text(chunk)):
            return ""
        return self._pieces([self._choice(index, chunk, text=chunk.text, logprobs=self._logprobs(index, chunk))])

    def _whole_choice(self, index: int, completion: Completion) -> Json:
        echo, scored = self._sequences.echoes[index], self._logprobs(index, completion)
        if scored and echo.logprobs:
            scored = {key: values + scored[key] for key, values in echo.logprobs.items()}
        choice = self._choice(index, completion, text=echo.text + completion.text, logprobs=scored)
        return choice | ({"prompt_logprobs": echo.prompt_logprobs} if echo.prompt_logprobs else {})

    @cached_property
    def _cursors(self) -> list[Cursor]:
        return [Cursor(len(echo.text)) for echo in self._sequences.echoes]

    def _logprobs(self, index: int, tokens: Tokens) -> dict[str, list[Any]] | None:
        if self._query.alternatives is None:
            return None
        vocabulary, skips = self._service.vocabulary, self._query.skip_special_tokens
        shown = (b"" if token.special and skips else token.data for token in map(vocabulary.token, tokens.token_ids))
        return logprobs.for_text(vocabulary, tokens, list(map(self._cursors[index].advance, shown)))


class ChatWriter(_ChoicesWriter):
    id_prefix, whole_object, piece_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _query: ChatQuery

    def whole(self) -> Json:
        scored = self._sequences.echoes[0].prompt_logprobs
        return super().whole() | ({"prompt_logprobs": scored} if scored else {})

    def opening(self) -> str:
        delta = {"role": "assistant", "content": ""}
        return self._pieces(self._choice(index, None, delta=delta) for index in range(self._query.n))

    def events(self, index: int, chunk: Chunk) -> str:
        delta = said(self._query, chunk)
        if not (any(delta.values()) or self._shows_without_text(chunk)):
            return ""
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls[index]
            self._calls[index] += 1
        return self._pieces([self._chat_choice(index, chunk, self._calls[index] > 0, delta=delta)])

    def _whole_choice(self, index: int, completion: Completion) -> Json:
        fields = said(self._query, completion)
        has_calls = "tool_calls" in fields
        message = {"role": "assistant", "content": None if has_calls else "", "refusal": None} | fields
        return self._chat_choice(index, completion, has_calls, message=message)

    @cached_property
    def _calls(self) -> list[int]:
        """How many calls each choice has streamed."""
        return [0] * self._query.n

    def _chat_choice(self, index: int, tokens: Tokens, has_calls: bool, **fields: Any) -> Json:
        if self._query.alternatives is not None:
            fields["logprobs"] = {"content": logprobs.for_chat(self._service.vocabulary, tokens), "refusal": None}
        if has_calls and tokens.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return self._choice(index, tokens, **fields)
