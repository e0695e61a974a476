"""Errors in the protocol's form."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:1000])  # A message may quote the input.
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body(), self.status, headers or _HEADERS.get(self.status))


def unsupported(feature: str, param: str, code: str = "unsupported_value") -> ApiError:
    return ApiError(400, f"this server does not support {feature}", param, code)
