"""An HTTP server that speaks the OpenAI protocol. It needs the `serve` extra."""

from lockstep.apps.server.app import create_app
from lockstep.apps.server.listening import bind, create_server, url_of
from lockstep.apps.server.service import Settings

__all__ = ["Settings", "bind", "create_app", "create_server", "url_of"]
