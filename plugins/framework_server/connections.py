"""Open connections, which cost a descriptor each whether or not they ever send a request.

uvicorn times only the silence between two requests, so a connection that sends nothing, trickles a header, or never
reads the end of its reply would stay for ever.
"""

import asyncio
import sys
import time
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

KEEP_ALIVE_SECONDS = 75  # above clients' and proxies' own, or a connection would close as it is reused
_FIRST_REQUEST_SECONDS = 30
_UNREAD_SECONDS = 30
_LEAST_CONNECTIONS = 4096


def raise_descriptor_limit(max_queue: int) -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * _wanted_connections(max_queue)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _wanted_connections(max_queue: int) -> int:
    return max(_LEAST_CONNECTIONS, 2 * max_queue)


def _most_connections(max_queue: int) -> int:
    """Half of the descriptors are left for the engine's own connections and files."""
    most = _wanted_connections(max_queue)
    if sys.platform != "win32":
        import resource

        if (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) >= 0:
            return min(most, soft // 2)
    return most


class Connections:
    """Used only from the server's loop."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        # When each must have sent its next request's headers. Those that have been idle for longest come first.
        self._deadlines: dict[Any, float] = {}
        self._unread_since: dict[Any, float] = {}  # those whose client is behind with reading

    def protocol_class(self) -> type[asyncio.Protocol]:
        connections = self

        class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
            def connection_made(self, transport: asyncio.Transport) -> None:
                super().connection_made(transport)
                connections._expect_request(self, _FIRST_REQUEST_SECONDS)
                connections._make_room()

            def on_response_complete(self) -> None:
                if connections._deadlines.pop(self, None) is not None:
                    connections._expect_request(self, KEEP_ALIVE_SECONDS)
                super().on_response_complete()

            def pause_writing(self) -> None:
                connections._unread_since[self] = time.monotonic()
                super().pause_writing()

            def resume_writing(self) -> None:
                connections._unread_since.pop(self, None)
                super().resume_writing()

            def connection_lost(self, error: Exception | None) -> None:
                connections._forget(self)
                super().connection_lost(error)

        return Protocol

    def close_overdue(self) -> None:
        now = time.monotonic()
        for connection in [each for each, deadline in self._deadlines.items() if deadline < now]:
            if not _is_being_answered(connection):
                self._close(connection)
        for connection in [each for each, since in self._unread_since.items() if since + _UNREAD_SECONDS < now]:
            self._close(connection)

    def _expect_request(self, connection: Any, seconds: float) -> None:
        self._deadlines[connection] = time.monotonic() + seconds

    def _make_room(self) -> None:
        """If no other is waiting for its client, the new one goes."""
        if len(self._deadlines) > _most_connections(self._max_queue):
            self._close(next(filter(self._waits_for_client, self._deadlines)))

    def _waits_for_client(self, connection: Any) -> bool:
        return not _is_being_answered(connection) or connection.cycle.more_body or connection in self._unread_since

    def _forget(self, connection: Any) -> None:
        self._deadlines.pop(connection, None)
        self._unread_since.pop(connection, None)

    def _close(self, connection: Any) -> None:
        self._forget(connection)
        connection.transport.abort()  # `close` would wait for the client to read


def _is_being_answered(connection: Any) -> bool:
    cycle = connection.cycle
    return cycle is not None and not cycle.response_complete and not connection.transport.is_closing()
