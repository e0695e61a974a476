"""Answers one query, whole or as server-sent events, for as long as its client is there."""

import asyncio
import logging

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.queries import Query
from lockstep.apps.server.sequences import Sequences
from lockstep.apps.server.service import Service
from lockstep.apps.server.writers import Writer, to_json

CLIENT_GONE = 499  # This status is only counted, since nobody is left to send it to.

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would hold the events back.
]


class Reply(Response):
    def __init__(self, service: Service, query: Query, writer_type: type[Writer]) -> None:
        super().__init__()
        self._service, self._query, self._writer_type = service, query, writer_type
        self._streaming: Writer | None = None  # It is set once the first event has gone out.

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
        with service.admit(query.sequence_count), Sequences(service, query) as sequences:
            await sequences.start()
            writer = self._writer_type(service, query, sequences)
            await (self._stream if query.stream else self._send_whole)(sequences, writer)

    async def _send_whole(self, sequences: Sequences, writer: Writer) -> None:
        while not sequences.finished:
            await sequences.take()
        body = await anyio.to_thread.run_sync(lambda: to_json(writer.whole()))
        await Response(body, media_type="application/json")(*self._ends)

    async def _stream(self, sequences: Sequences, writer: Writer) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        self._streaming = writer
        await self._send_events(writer.opening())
        while not sequences.finished:
            await self._send_events("".join(writer.events(*entry) for entry in await sequences.take()))
        await self._send_events(writer.closing(), last=True)

    async def _send_events(self, events: str, last: bool = False) -> None:
        if events:
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": not last})

    async def _fail(self, error: ApiError) -> int:
        if self._streaming:
            await self._send_events(self._streaming.failure(error), last=True)
        else:
            await error.response()(*self._ends)
        return error.status


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
