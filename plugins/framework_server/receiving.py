"""Reads a request's body within the limits."""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import Request

from framework.bodies import Fields, parse_json
from framework_server.failures import HttpError
from framework_server.traffic import Ticket

# The parser holds the GIL, and a parsed value takes up to 30 times its bytes. Objects and their keys cost the most.
MAX_VALUES = 4_000_000
MAX_OBJECTS_AND_KEYS = 500_000
_SILENT_SECONDS = 30


async def read_body(request: Request, ticket: Ticket | None, limit: int) -> bytearray:
    if media_type(request) != "application/json":
        raise HttpError(415, "send the body with Content-Type: application/json")
    too_large = HttpError(413, f"the body is above the limit of {limit} bytes")
    length = request.headers.get("content-length", "")
    if length.isdecimal() and (len(length) > 20 or int(length) > limit):
        raise too_large
    body = bytearray()
    async for part in body_parts(request):
        if len(body) + len(part) > limit:
            raise too_large
        if ticket is not None:
            ticket.hold_bytes(len(part))
        body += part
    return body


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def body_parts(request: Request) -> AsyncIterator[bytes]:
    parts = request.stream()
    while True:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                part = await anext(parts, None)
        except TimeoutError:
            raise HttpError(408, f"no more of the body came for {_SILENT_SECONDS} s") from None
        if part is None:
            return
        yield part


def parse_body(body: bytes | bytearray) -> Fields:
    if len(body) > MAX_OBJECTS_AND_KEYS:
        brackets = body.count(b"[") + body.count(b"{")
        if brackets + body.count(b":") > MAX_OBJECTS_AND_KEYS:
            raise HttpError(413, f"the body has more than {MAX_OBJECTS_AND_KEYS} colons and brackets")
        if brackets + body.count(b",") > MAX_VALUES:
            raise HttpError(413, f"the body has more than {MAX_VALUES} commas and brackets")
    return Fields(parse_json(body, "the body"))
