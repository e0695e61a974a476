"""The routes, and the checks that come before a body is parsed."""

import hashlib
import hmac
from collections.abc import Callable
from typing import Any

from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lockstep import Engine, EngineClosedError
from lockstep.apps.server.choices import ChatWriter, TextWriter
from lockstep.apps.server.conversations import Conversation
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.queries import ChatQuery, Query, TextQuery
from lockstep.apps.server.reply import CLIENT_GONE, Reply
from lockstep.apps.server.responses import ResponsesQuery, ResponsesWriter
from lockstep.apps.server.service import Service, Settings
from lockstep.apps.server.tokenizing import detokenize, tokenize
from lockstep.apps.server.writers import Writer

_SMALL_BODY = 16_384  # A body of this many bytes takes a few milliseconds at most.


def create_app(engine: Engine, settings: Settings | None = None) -> FastAPI:
    """An ASGI application for `engine`, which stays the caller's to close."""
    settings = settings or Settings()
    service = Service(engine, settings)
    # Large bodies take turns on a thread, so that any number of them leave the event loop its share of the GIL.
    parsing, tokenizing = CapacityLimiter(1), CapacityLimiter(1)

    async def authorize(request: Request) -> None:
        if settings.api_key is not None:
            _check_key(request, settings.api_key)

    async def reply(request: Request, query_type: type[Query], writer_type: type[Writer]) -> Response:
        body = await _read_body(request, settings.max_body_bytes)
        is_small = len(body) <= _SMALL_BODY
        query = query_type.parse(body) if is_small else await run_sync(query_type.parse, body, limiter=parsing)
        if service.parses_replies and isinstance(query, Conversation):
            query = query.with_parsing()
        return Reply(service, query, writer_type)

    async def convert(request: Request, answer: Callable[[Service, bytes], Response]) -> Response:
        body = await _read_body(request, settings.max_body_bytes)
        return await run_sync(answer, service, body, limiter=None if len(body) <= _SMALL_BODY else tokenizing)

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorize)])

    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await reply(request, TextQuery, TextWriter)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await reply(request, ChatQuery, ChatWriter)

    @guarded.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await reply(request, ResponsesQuery, ResponsesWriter)

    @guarded.post("/tokenize")
    async def encode(request: Request) -> Response:
        return await convert(request, tokenize)

    @guarded.post("/detokenize")
    async def decode(request: Request) -> Response:
        return await convert(request, detokenize)

    @guarded.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(service.card, service.model_names()))}

    @guarded.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        return service.card(name)

    @guarded.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        engine.stats()
        return {"status": "ok"}

    @app.exception_handler(EngineClosedError)
    async def report_closed(_: Request, error: EngineClosedError) -> Response:
        return ApiError(503, str(error)).response()

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        service.metrics.requests.labels(error.status).inc()
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return ApiError(error.status_code, message).response(error.headers)

    app.include_router(guarded)
    return app


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time taken does not tell even that of the key.
    digests = (hashlib.sha256(data).digest() for data in (given.strip().encode("latin-1"), key.encode()))
    if not hmac.compare_digest(*digests) or scheme.lower() != "bearer":
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is larger than the limit of {limit} bytes", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():  # A chunked body states no length.
            body += piece
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(CLIENT_GONE, "the client left before it had sent the body") from None
    return bytes(body)
