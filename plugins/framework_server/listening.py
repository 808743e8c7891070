"""The socket, uvicorn, and the way out on SIGTERM."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from framework import InvalidRequestError
from framework_server.connections import KEEP_ALIVE_SECONDS, Connections, raise_descriptor_limit
from framework_server.guard import is_loopback
from framework_server.logs import limit_repeats
from framework_server.service import Service

logger = logging.getLogger("framework.server")

_BACKLOG = 2048
_GOODBYE_SECONDS = 5  # for the requests that the drain cut off to tell their clients
_ACCEPTED_AT_ONCE = 16  # so that idle connections can be closed before the descriptors run out
_SWITCH_SECONDS = 0.001  # how long another thread may keep the GIL from the event loop, each time that it asks


@contextlib.contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not a host name"
        raise InvalidRequestError(f"cannot listen on {host!r:.80}, port {port}: {cause}") from None


def bind(host: str, port: int, *, only_loopback: bool = True) -> socket.socket:
    """It does not listen yet, so a client is refused, not kept waiting, while the model loads."""
    with _explaining(host, port), contextlib.ExitStack() as on_failure:
        # The lowest family is IPv4, which is what clients mean by localhost.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if only_loopback and not is_loopback(str(address[0])):
            raise InvalidRequestError(
                f"other machines can reach {host!r:.80}; set --api-key, or --no-api-key to let anyone use the model"
            )
        listener = on_failure.enter_context(socket.socket(family, kind, protocol))  # asyncio's NODELAY needs protocol
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        on_failure.pop_all()
        return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class DrainingServer(uvicorn.Server):
    """Stops taking connections, lets requests finish for `drain_seconds`, and then ends the rest with an error."""

    def __init__(self, app: FastAPI, drain_seconds: float) -> None:
        self._service: Service = app.state.service
        self.connections = Connections(self._service.options.max_queue)
        config = uvicorn.Config(
            app,
            http=self.connections.protocol_class(),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            backlog=_ACCEPTED_AT_ONCE,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(drain_seconds) + _GOODBYE_SECONDS,
        )
        super().__init__(config)
        self._drain_seconds = drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio takes one number for the backlog and for how many it accepts at once

    async def on_tick(self, counter: int) -> bool:
        self.connections.close_overdue()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        traffic = self._service.traffic
        if traffic.requests:
            logger.warning("waiting up to %g s for %d requests to finish", self._drain_seconds, traffic.requests)
        asyncio.get_running_loop().call_later(self._drain_seconds, traffic.end_all)
        await super().shutdown(sockets)
        traffic.end_all()  # after a second Ctrl-C
        await asyncio.sleep(0.05 if traffic.requests else 0)


def run(app: FastAPI, listener: socket.socket, drain_seconds: float) -> None:
    server, service = DrainingServer(app, drain_seconds), app.state.service
    host, port = listener.getsockname()[:2]
    with _explaining(host, port):
        listener.listen(_BACKLOG)
    limit_repeats()
    raise_descriptor_limit(service.options.max_queue)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection would stall every stream to walk all of torch and transformers
    # uvicorn raises the signal again once it has drained, which would end the process before the engine is closed.
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        print(f"serving {service.model.name} at {url_of(listener)}", file=sys.stderr, flush=True)
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)
