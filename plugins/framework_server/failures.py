"""The status that an error gets, and each API's body for it."""

import logging
from collections.abc import Callable
from typing import Any, TypeAlias

from starlette.responses import Response

from framework import InferError, InvalidRequestError, RequestCancelledError, UnsupportedError
from framework.backend import one_line
from framework_server.wire import json_response

logger = logging.getLogger("framework.server")

_LONGEST_MESSAGE = 2000
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
# Until its body is read, /generate may be either's; SGLang's clients know TGI's shape of error too.
_TGI_PATHS = ("/", "/generate", "/generate_stream", "/info")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class HttpError(InferError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."
        self.code = code


ErrorFormat: TypeAlias = Callable[[HttpError], tuple[int, dict[str, Any]]]


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InvalidRequestError):
        return HttpError(400, one_line(error))
    if isinstance(error, UnsupportedError):
        return HttpError(400, one_line(error), "unsupported")
    if isinstance(error, RequestCancelledError):  # by a pause; clients would retry a 5xx
        return HttpError(410, one_line(error), "aborted")
    if isinstance(error, InferError):
        logger.error("a request failed: %s", one_line(error))
        return HttpError(500, one_line(error))
    logger.error("a request failed", exc_info=error)
    return HttpError(500, f"the request failed with {type(error).__name__}; the server's log has the cause")


def openai_error(error: HttpError) -> tuple[int, dict[str, Any]]:
    """SGLang's clients read it too. ms-swift's reads `object` and `message` at the top."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    details = {"message": error.message, "type": kind, "param": None, "code": error.code}
    return error.status, {"error": details, "object": "error", "message": error.message}


def tgi_error(error: HttpError) -> tuple[int, dict[str, Any]]:
    kind = "generation" if error.status >= 500 else "validation"
    if error.status in (429, 503):
        kind = "overloaded"
    return {400: 422, 500: 424}.get(error.status, error.status), {"error": error.message, "error_type": kind}


def anthropic_error(error: HttpError) -> tuple[int, dict[str, Any]]:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return error.status, {"type": "error", "error": {"type": kind, "message": error.message}}


def error_format_for(path: str) -> ErrorFormat:
    if path.startswith("/v1/messages"):
        return anthropic_error
    if path == "/generate":
        return lambda error: (error.status, tgi_error(error)[1])
    return tgi_error if path in _TGI_PATHS else openai_error


def error_response(error: HttpError, error_format: ErrorFormat) -> Response:
    status, body = error_format(error)
    return json_response(body, status, _HEADERS.get(status))
