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
from framework_server.guard import is_loopback
from framework_server.service import Service

logger = logging.getLogger("framework.server")

_BACKLOG = 2048
_GOODBYE_SECONDS = 5  # for the requests that the drain cut off to tell their clients
_KEEP_ALIVE_SECONDS = 75  # above clients' and proxies' own, or a connection would close as it is reused


@contextlib.contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not a host name"
        raise InvalidRequestError(f"cannot listen on {host!r:.80}, port {port}: {cause}") from None


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is refused, not kept waiting, while the model loads."""
    with _explaining(host, port), contextlib.ExitStack() as on_failure:
        # The lowest family is IPv4, which is what clients mean by localhost.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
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
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(drain_seconds) + _GOODBYE_SECONDS,
        )
        super().__init__(config)
        self._service: Service = app.state.service
        self._drain_seconds = drain_seconds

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
    if service.options.api_key is None and not is_loopback(host):
        logger.warning("there is no --api-key, so anyone who can reach this address can use the model")
    gc.freeze()  # or each full collection would stall every stream to walk all of torch and transformers
    # uvicorn raises the signal again once it has drained, which would end the process before the engine is closed.
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        print(f"serving {service.model.name} at {url_of(listener)}", file=sys.stderr, flush=True)
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)
