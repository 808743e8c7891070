"""Replies as bytes. They are ASCII, since some clients split lines at characters such as U+2028."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from starlette.responses import Response

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

DONE = b"data: [DONE]\n\n"


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, media_type="application/json")


def as_events(bodies: Iterable[Any]) -> bytes:
    return "".join([f"data: {_encode(body)}\n\n" for body in bodies]).encode()
