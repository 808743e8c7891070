"""Writes one reply to its client, who may be slow to read it."""

import asyncio
from collections import deque
from collections.abc import Iterable

from starlette.types import Send

from framework_server.traffic import Ticket
from framework_server.wire import SLICE_BYTES

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ReplyWriter:
    """One task writes at a time. If it is cancelled, the next first sends what is left, so that no event is cut."""

    def __init__(self, send: Send) -> None:
        self.has_ended = False
        self._send = send
        self._head: asyncio.Future[None] | None = None
        self._unsent: deque[bytes] = deque()

    @property
    def has_begun(self) -> bool:
        return self._head is not None

    async def send_json(self, data: list[bytes], ticket: Ticket) -> None:
        self._begin([(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, data)))])
        await self._write(data, ticket, last=True)

    async def send_events(self, data: bytes, ticket: Ticket, *, last: bool = False) -> None:
        if self._head is None:
            self._begin([*_STREAM_HEADERS])
        await self._write([data], ticket, last)

    def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._head = asyncio.ensure_future(
            self._send({"type": "http.response.start", "status": 200, "headers": headers})
        )

    async def _write(self, data: Iterable[bytes], ticket: Ticket, last: bool) -> None:
        self.has_ended, unsent = last, self._unsent
        for each in data:
            if len(each) <= SLICE_BYTES:
                unsent.append(each)
            else:
                unsent.extend(each[at : at + SLICE_BYTES] for at in range(0, len(each), SLICE_BYTES))
        while unsent:
            with ticket.client_wait:
                if self._head is not None and not self._head.done():
                    await asyncio.shield(self._head)
                await self._send(
                    {"type": "http.response.body", "body": unsent[0], "more_body": not last or len(unsent) > 1}
                )
            unsent.popleft()
