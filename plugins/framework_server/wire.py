"""Replies as bytes. They are ASCII, since some clients split lines at characters such as U+2028."""

import itertools
import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
_encode = _encoder.encode

DONE = b"data: [DONE]\n\n"
SLICE_BYTES = 1 << 18  # the most that is handed to a connection at once, so that a slow reader costs little memory
_HUGE_BYTES = 8 << 20
_STRINGS_AT_ONCE = 1 << 14


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, media_type="application/json")


def sliced_json_response(data: bytes) -> Response:
    async def slices() -> AsyncIterator[bytes]:
        for start in range(0, len(data), SLICE_BYTES):
            yield data[start : start + SLICE_BYTES]

    return StreamingResponse(slices(), media_type="application/json")


def json_bytes(body: Any, expected_size: int = 0) -> Iterator[bytes]:
    """The C encoder holds the GIL until it is done, so a huge body takes the slower one."""
    if expected_size < _HUGE_BYTES:
        yield _encode(body).encode()
        return
    strings = _encoder.iterencode(body)
    while text := "".join(itertools.islice(strings, _STRINGS_AT_ONCE)):
        yield text.encode()


def event_bytes(bodies: Iterable[Any], *, named: bool, expected_size: int = 0) -> Iterator[bytes]:
    """Server-sent events. A named one repeats its body's `type` on a line of its own."""
    for body in bodies:
        yield f"event: {body['type']}\ndata: ".encode() if named else b"data: "
        yield from json_bytes(body, expected_size)
        yield b"\n\n"
