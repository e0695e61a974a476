"""The socket, and uvicorn on it."""

import socket

import uvicorn

from lockstep import Engine
from lockstep.apps.server.app import create_app
from lockstep.apps.server.service import Settings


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
        create_app(engine, settings),
        ws="none",
        lifespan="off",
        log_config=None,  # uvicorn's own would change the logging of the whole process.
        access_log=False,
        timeout_keep_alive=75,  # Longer than clients keep a connection, so that they never pick one as it closes.
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    return uvicorn.Server(config)
