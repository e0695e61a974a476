"""Answers one query, whole or as server-sent events, for as long as its client is there."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Iterable

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

from lockstep import Chunk
from lockstep.apps.server.choices import Choice, Json
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.queries import Query
from lockstep.apps.server.sequences import Sequences
from lockstep.apps.server.service import Service

CLIENT_GONE = 499  # This status is only counted, since nobody is left to send it to.

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would hold the events back.
]
# ASCII only: some clients also split lines at characters such as U+2028.
_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Reply(Response):
    def __init__(self, service: Service, query: Query, kind: type[Choice]) -> None:
        super().__init__()
        self._service, self._query, self._kind, self._streaming = service, query, kind, False
        self._head: Json = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.piece_object if query.stream else kind.whole_object,
            "created": int(time.time()),
            "model": service.model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._ends, self._send, status = (scope, receive, send), send, CLIENT_GONE
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                status = await self._answer_or_fail()
                tasks.cancel_scope.cancel()
        except asyncio.CancelledError:  # The time to drain is over.
            with anyio.move_on_after(1):
                status = await self._fail(ApiError(503, "the server is shutting down"))
        finally:
            self._service.metrics.requests.labels(status).inc()

    async def _answer_or_fail(self) -> int:
        try:
            await self._answer()
        except ApiError as error:
            return await self._fail(error)
        except Exception:
            logging.getLogger(__name__).exception("a request failed")
            return await self._fail(ApiError(500, "the request failed: the server's log has the cause"))
        return 200

    async def _answer(self) -> None:
        service, query = self._service, self._query
        with service.admit(len(query.prompts) * query.n), Sequences(service, query) as sequences:
            await sequences.start()
            choices = [
                self._kind(index, query, service.vocabulary, echo) for index, echo in enumerate(sequences.echoes)
            ]
            await (self._stream if query.stream else self._send_whole)(sequences, choices)

    async def _send_whole(self, sequences: Sequences, choices: list[Choice]) -> None:
        chunks: dict[int, Chunk] = {}
        while not sequences.finished:
            chunks |= await sequences.take()

        def render() -> str:
            listed = [choice.whole(chunks[index]) for index, choice in enumerate(choices)]
            return _to_json(self._head | {"choices": listed, "usage": sequences.usage()})

        await Response(await anyio.to_thread.run_sync(render), media_type="application/json")(*self._ends)

    async def _stream(self, sequences: Sequences, choices: list[Choice]) -> None:
        wants_usage = self._query.stream_options.include_usage
        head = self._head | ({"usage": None} if wants_usage else {})
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        self._streaming = True
        await self._send_events(head | {"choices": [opening]} for choice in choices if (opening := choice.opening()))
        while not sequences.finished:
            await self._send_events(
                head | {"choices": [choices[index].piece(chunk)]}
                for index, chunk in (await sequences.take()).items()
                if choices[index].shows(chunk)
            )
        await self._send_events([head | {"choices": [], "usage": sequences.usage()}] if wants_usage else [], last=True)

    async def _send_events(self, events: Iterable[Json], last: bool = False) -> None:
        body = "".join(f"data: {_to_json(event)}\n\n" for event in events) + ("data: [DONE]\n\n" if last else "")
        if body:
            await self._send({"type": "http.response.body", "body": body.encode(), "more_body": not last})

    async def _fail(self, error: ApiError) -> int:
        if self._streaming:
            await self._send_events([error.body()], last=True)
        else:
            await error.response()(*self._ends)
        return error.status


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
