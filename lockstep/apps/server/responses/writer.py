"""A response and its events. A whole response is the end of a stream whose events nobody reads.

Reasoning and text stream as they come, each in an item that is closed when the other begins. Calls come last.
"""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from lockstep import Chunk
from lockstep.apps.server import logprobs
from lockstep.apps.server.bodies import Json
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.logprobs import Tokens
from lockstep.apps.server.responses.query import ResponsesQuery
from lockstep.apps.server.sequences import Sequences
from lockstep.apps.server.service import Service
from lockstep.apps.server.writers import Writer, new_id, said, to_json


@dataclass
class _Passage:
    """An item with one part of text, while that is being written. It is a message or reasoning."""

    is_message: bool
    id: str
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def part_type(self) -> str:
        return "output_text" if self.is_message else "reasoning_text"

    def part(self) -> Json:
        part: Json = {"type": self.part_type, "text": "".join(self.pieces)}
        return part | ({"annotations": [], "logprobs": self.logprobs} if self.is_message else {})

    def item(self, status: str) -> Json:
        own: Json = (
            {"type": "message", "role": "assistant"} if self.is_message else {"type": "reasoning", "summary": []}
        )
        return own | {"id": self.id, "status": status, "content": [] if status == "in_progress" else [self.part()]}


class ResponsesWriter(Writer):
    _query: ResponsesQuery

    def __init__(self, service: Service, query: ResponsesQuery, sequences: Sequences) -> None:
        super().__init__(service, query, sequences)
        self._id, self._numbers = new_id("resp_"), itertools.count()
        self._unsent: list[str] = []
        self._output: list[Json] = []  # The items that are done.
        self._passage: _Passage | None = None
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []  # They go out with the message's next text.

    def whole(self) -> Json:
        self._add(self._sequences.completions[0])
        return self._finish()

    def opening(self) -> str:
        for kind in ("created", "in_progress"):
            self._emit(f"response.{kind}", response=self._response("in_progress"))
        return self._flush()

    def events(self, index: int, chunk: Chunk) -> str:
        self._add(chunk)
        return self._flush()

    def closing(self) -> str:
        response = self._finish()
        self._emit(f"response.{response['status']}", response=response)
        return self._flush()

    def failure(self, error: ApiError) -> str:
        # The specification has the details at the top, and the `openai` client looks for them under `error`.
        self._emit("error", code=error.code, message=str(error), param=error.param, **error.body())
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        self._emit("response.failed", response=self._response("failed") | {"error": cause})
        return self._flush()

    def _add(self, tokens: Tokens) -> None:
        fields = said(self._query, tokens)
        if self._query.alternatives is not None:
            self._logprobs += logprobs.for_chat(self._service.vocabulary, tokens)
        if text := fields.get("reasoning_content"):
            self._write(text, is_message=False)
        if text := fields.get("content"):
            self._write(text, is_message=True)
        self._calls += fields.get("tool_calls", ())

    def _write(self, text: str, is_message: bool) -> None:
        passage = self._open(is_message)
        passage.pieces.append(text)
        scored = {"logprobs": self._take_logprobs(passage)} if is_message else {}
        self._emit_part(passage, f"{passage.part_type}.delta", delta=text, **scored)

    def _open(self, is_message: bool) -> _Passage:
        if not self._passage or self._passage.is_message != is_message:
            self._close("completed")
            self._passage = passage = _Passage(is_message, new_id("msg_" if is_message else "rs_"))
            self._emit_item("output_item.added", item=passage.item("in_progress"))
            self._emit_part(passage, "content_part.added", part=passage.part())
        return self._passage

    def _close(self, status: str) -> None:
        if passage := self._passage:
            if passage.is_message:
                self._take_logprobs(passage)
            part, self._passage = passage.part(), None
            scored = {"logprobs": passage.logprobs} if passage.is_message else {}
            self._emit_part(passage, f"{passage.part_type}.done", text=part["text"], **scored)
            self._emit_part(passage, "content_part.done", part=part)
            self._complete(passage.item(status))

    def _take_logprobs(self, passage: _Passage) -> list[Json]:
        taken, self._logprobs = self._logprobs, []
        passage.logprobs += taken
        return taken

    def _call(self, call: Json) -> None:
        item_id, arguments = new_id("fc_"), call["function"]["arguments"]
        item = {"type": "function_call", "id": item_id, "call_id": call["id"], **call["function"]}
        self._emit_item("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        self._emit_item("function_call_arguments.delta", item_id=item_id, delta=arguments)
        self._emit_item("function_call_arguments.done", item_id=item_id, name=item["name"], arguments=arguments)
        self._complete(item | {"status": "completed"})

    def _complete(self, item: Json) -> None:
        self._emit_item("output_item.done", item=item)
        self._output.append(item)

    def _finish(self) -> Json:
        was_cut = self._sequences.completions[0].finish_reason == "length"
        status = "incomplete" if was_cut else "completed"
        if not (was_cut or self._calls or any(item["type"] == "message" for item in self._output)):
            self._open(is_message=True)  # An answer that is empty is still an answer.
        self._close(status)
        for call in self._calls:
            self._call(call)
        ending = (
            {"incomplete_details": {"reason": "max_output_tokens"}} if was_cut else {"completed_at": int(time.time())}
        )
        return self._response(status) | ending | {"usage": self._usage()}

    def _usage(self) -> Json:
        prompt, cached, new = self._sequences.usage()
        reasoning = "".join(item["content"][0]["text"] for item in self._output if item["type"] == "reasoning")
        reasoned = len(self._service.tokenizer.encode_continuation(reasoning))
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, new)},
            "total_tokens": prompt + new,
        }

    def _response(self, status: str) -> Json:
        query = self._query
        repeated = (
            *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
            *("temperature", "tool_choice", "tools", "top_logprobs", "top_p"),
        )
        text_format = query.text.format.model_dump(by_alias=True, exclude_unset=True)
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": self._output,
            **{name: getattr(query, name) for name in repeated},
            "reasoning": {"effort": query.effort, "summary": None},
            "text": {"format": {"type": "text"} | text_format},
            "truncation": "disabled",
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def _emit_part(self, passage: _Passage, kind: str, **fields: Any) -> None:
        self._emit_item(kind, item_id=passage.id, content_index=0, **fields)

    def _emit_item(self, kind: str, **fields: Any) -> None:
        self._emit(f"response.{kind}", output_index=len(self._output), **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._query.stream:
            event = {"type": kind, "sequence_number": next(self._numbers), **fields}
            self._unsent.append(f"event: {kind}\ndata: {to_json(event)}\n\n")

    def _flush(self) -> str:
        events, self._unsent = "".join(self._unsent), []
        return events
