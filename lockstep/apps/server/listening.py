"""The socket, and uvicorn on it."""

import asyncio
import socket
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep import Engine
from lockstep.apps.server.app import create_app
from lockstep.apps.server.errors import ApiError
from lockstep.apps.server.service import Settings

_FAREWELL_SECONDS = 2  # Requests that outlast the drain get this long to tell their clients.


def bind(host: str = "127.0.0.1", port: int = 8000) -> socket.socket:
    """Claim an address, so that a taken port is known before the model loads. Port 0 picks a free one."""
    listener = None
    try:
        # asyncio turns Nagle's algorithm off only if the socket names its protocol, as these do.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise ValueError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(engine: Engine, settings: Settings) -> uvicorn.Server:
    """Its `run([listener])` serves until a signal comes or `should_exit` is set, and then drains."""
    config = uvicorn.Config(
        partial(_answer_if_cancelled, create_app(engine, settings)),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,  # uvicorn's own would change the logging of the whole process.
        access_log=False,
        timeout_keep_alive=75,  # Clients drop a connection sooner, so they never pick one as it closes.
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    return _Server(config)


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the requests that were cancelled. uvicorn would leave at once, and cut off their last words."""
        await super().shutdown(sockets)
        if tasks := set(self.server_state.tasks):
            for task in tasks:
                if not task.cancelling():  # A second Ctrl-C ends the drain without cancelling them.
                    task.cancel()
            await asyncio.wait(tasks, timeout=_FAREWELL_SECONDS)


async def _answer_if_cancelled(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Give a 503 to a request that the drain's end finds unanswered, such as one whose body is still on its way."""
    answered = False

    async def send_noting(message: Message) -> None:
        nonlocal answered
        answered = True
        await send(message)

    try:
        await app(scope, receive, send_noting)
    except asyncio.CancelledError:
        if not answered:
            await ApiError(503, "the server is shutting down").response()(scope, receive, send)
