"""/v1/responses, without state. A request is turned into a chat, and the reply into output items."""

from lockstep.apps.server.responses.query import ResponsesQuery
from lockstep.apps.server.responses.writer import ResponsesWriter

__all__ = ["ResponsesQuery", "ResponsesWriter"]
