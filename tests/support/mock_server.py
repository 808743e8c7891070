"""An HTTP server on loopback that a test subclasses, and can make misbehave."""

import contextlib
import json
import socket
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Seen:
    path: str
    headers: Any
    body: Any
    port: int  # the client's, which tells connections apart


@dataclass
class Reply:
    """`body` is JSON, bytes, or an iterator for a stream: of JSON events, and of bytes that are sent as they are."""

    body: Any
    status: int = 200
    headers: dict = field(default_factory=dict)


class Reset(Exception):
    """Raised by a route or a stream, it resets the connection."""


def event(data):
    return f"data: {data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(length := int(self.headers.get("content-length", 0)))
        if len(data) < length:
            raise ConnectionError("the client hung up")
        seen = Seen(self.path, self.headers, json.loads(data) if data else None, self.client_address[1])
        try:
            with self.server.mock.serving(seen):
                reply = self.server.mock.answer(seen)
                self._send(reply if isinstance(reply, Reply) else Reply(reply))
        except (Reset, ConnectionError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True

    do_GET = do_POST

    def handle(self):
        self.server.mock.connections.add(self.connection)
        with contextlib.suppress(ConnectionError):
            super().handle()
        self.server.mock.connections.discard(self.connection)

    def _send(self, reply):
        streams, body = isinstance(reply.body, Iterator), reply.body
        if streams:
            headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        else:
            headers = {"content-type": "text/plain" if isinstance(body, bytes) else "application/json"}
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            headers["content-length"] = len(body)
        self.send_response(reply.status)
        for name, value in (headers | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if not streams:
            self.wfile.write(body)
            return
        for part in body:
            data = part if isinstance(part, bytes) else event(part)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class MockServer:
    """A route such as /v1/models is the method `route_v1_models(body)`, and `routes` can replace any of them."""

    def __init__(self, port=0):
        self.seen = []
        self.routes = {}
        self.connections = set()
        self.active = self.most_active = 0
        self.closing = threading.Event()  # what a stalling route waits for
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.mock = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def bodies(self, path):
        return [seen.body for seen in self.seen if seen.path == path]

    def answer(self, seen):
        route = self.routes.get(seen.path) or getattr(self, "route" + seen.path.replace("/", "_"), None)
        return route(seen.body) if route else Reply({"detail": "Not Found"}, 404)

    @contextlib.contextmanager
    def serving(self, seen):
        with self._lock:
            self.seen.append(seen)
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        try:
            yield
        finally:
            with self._lock:
                self.active -= 1
