"""The routes, and the checks that come before a body is parsed."""

import hashlib
import hmac
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lockstep import Engine, EngineClosedError
from lockstep.apps.server.choices import ChatChoice, Choice, TextChoice
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.queries import ChatQuery, Query, TextQuery
from lockstep.apps.server.reply import CLIENT_GONE, Reply
from lockstep.apps.server.service import Service, Settings


def create_app(engine: Engine, settings: Settings | None = None) -> FastAPI:
    """An ASGI application for `engine`, which stays the caller's to close."""
    settings = settings or Settings()
    service = Service(engine, settings)
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "lockstep",
        "max_model_len": service.max_seq_len,
    }

    async def authorize(request: Request) -> None:
        if settings.api_key is not None:
            _check_key(request, settings.api_key)

    async def reply(request: Request, query_type: type[Query], kind: type[Choice]) -> Response:
        query = query_type.parse(await _read_body(request, settings.max_body_bytes))
        service.check_model(query.model)
        return Reply(service, query, kind)

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorize)])

    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await reply(request, TextQuery, TextChoice)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await reply(request, ChatQuery, ChatChoice)

    @guarded.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return card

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
