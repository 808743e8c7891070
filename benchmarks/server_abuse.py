"""How long a one-token request takes beside each kind of abusive client, on the benchmark's own server on loopback."""

import contextlib
import itertools
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import psutil

from benchmarks.errors import BenchmarkError

MAX_QUEUE = 64  # so that a few clients can fill it
_MOST_SECONDS = 1.0
_MOST_LOG_BYTES = 100_000
_PATIENCE_SECONDS = 40
_IDLE_PERCENT = 5
_DESCRIPTORS = 256
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_ONE_TOKEN = {"prompt": "Hi", "max_tokens": 1}


@dataclass(frozen=True)
class Server:
    http: httpx2.Client
    process: psutil.Process
    log: Path

    def connect(self, data: bytes = b"", *, small_buffer: bool = False) -> socket.socket:
        (connection := socket.socket()).settimeout(_PATIENCE_SECONDS)
        if small_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        with contextlib.suppress(ConnectionError):  # the server may refuse it halfway
            connection.sendall(data)
        return connection

    def gauge(self, name: str) -> float:
        return float(re.findall(rf"(?m)^framework_infer_{name} (.*)", self.http.get("/metrics").text)[0])

    def wait_for(self, name: str, value: float) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (now := self.gauge(name)) != value:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{name} is still {now:g}, not {value:g}")
            time.sleep(0.1)

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.process.cpu_percent(0.5) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                raise BenchmarkError("the server is still busy")


# It gives a function that says whether it has more to do.
Abuser = Callable[[Server], AbstractContextManager[Callable[[], bool]]]


def _request(path: str, body: dict[str, Any]) -> bytes:
    data = json.dumps(body, separators=(",", ":"))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode()


@contextlib.contextmanager
def _idle_connections(server: Server) -> Iterator[Callable[[], bool]]:
    usual = server.process.rlimit(psutil.RLIMIT_NOFILE)
    server.process.rlimit(psutil.RLIMIT_NOFILE, (_DESCRIPTORS, usual[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(server.process.rlimit, psutil.RLIMIT_NOFILE, usual)
        for number in range(2 * _DESCRIPTORS):
            stack.enter_context(server.connect(b"POST / HTTP/1.1\r\nHo" * (number % 2)))
        yield lambda: False


def _stalling(count: int, data: bytes) -> Abuser:
    """They fill the queue, and are timed from when the server has no more work for them."""

    @contextlib.contextmanager
    def abuse(server: Server) -> Iterator[Callable[[], bool]]:
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(server.connect(data, small_buffer=True))
            server.wait_for("queued_choices", MAX_QUEUE)
            server.wait_until_idle()
            time.sleep(2)  # from which a client counts as slow
            yield lambda: False

    return abuse


def _repeating(clients: int, make: Callable[[int], bytes], *, leaves: bool = False, once: bool = False) -> Abuser:
    """Each client sends one request after another. With `once`, the timing lasts until each has had one reply."""

    @contextlib.contextmanager
    def abuse(server: Server) -> Iterator[Callable[[], bool]]:
        stop, numbers, first = threading.Event(), itertools.count(), make(0)

        def send() -> None:
            while not stop.is_set():
                with server.connect(first if len(first) > 1000 else make(next(numbers))) as connection:
                    with contextlib.suppress(ConnectionError):
                        if not leaves and (status := connection.recv(12)[9:]).startswith(b"5"):
                            raise BenchmarkError(f"an abusive request got status {status.decode()}")
                        while not leaves and connection.recv(1 << 20):
                            pass
                    if once:
                        return
                    stop.wait(0.1 if leaves else 0.02)

        with ThreadPoolExecutor(clients) as pool:
            senders = [pool.submit(send) for _ in range(clients)]
            try:
                yield lambda: once and not all(sender.done() for sender in senders)
            finally:
                stop.set()
        for sender in senders:
            sender.result()

    return abuse


def _asking(clients: int, path: str, body: Callable[[int], dict[str, Any]], **how: bool) -> Abuser:
    return _repeating(clients, lambda number: _request(path, body(number)), **how)


def _chat_of(count: int) -> Callable[[int], dict[str, Any]]:
    return lambda _: {"messages": [{"role": "user", "content": "Hello there"}] * count}


def _abusers() -> dict[str, Abuser]:
    wordy = {"prompt": "a", "n": 16, "ignore_eos": True, "logprobs": 256}
    unknown_keys = {f"note{index}": 1 for index in range(200_000)}
    return {
        "512 idle connections, with 256 descriptors": _idle_connections,
        "8 that send garbage": _repeating(8, lambda _: b"\x00garbage\r\n\r\n"),
        "64 that never finish a body": _stalling(MAX_QUEUE, _request(_COMPLETIONS, _ONE_TOKEN)[:-1]),
        "4 that never read a reply": _stalling(4, _request(_COMPLETIONS, wordy | {"max_tokens": 64, "stream": True})),
        "8 with regexes that force a gigabyte": _asking(
            8, _COMPLETIONS, lambda number: _ONE_TOKEN | {"regex": f"((a{{1000}}){{1000}}){{{1000 + number}}}"}
        ),
        "1 with a slow grammar on 32 choices": _asking(
            1,
            _COMPLETIONS,
            lambda number: {"prompt": "a", "max_tokens": 3, "n": 32, "regex": f"[bc]a{{{90000 + number}}}"},
        ),
        "4 with a schema of 200,000 keys": _asking(
            4, _COMPLETIONS, lambda _: _ONE_TOKEN | {"json_schema": unknown_keys}
        ),
        "4 with 500,000 messages": _asking(4, _CHAT, _chat_of(500_000)),
        "4 with 8,000 messages": _asking(4, "/v1/messages", _chat_of(8_000)),
        "4 with 30 MB of text": _asking(4, "/v1/responses", lambda _: {"input": "river " * 5_000_000}),
        "2 with 3 million bad ids": _asking(
            2, _COMPLETIONS, lambda _: _ONE_TOKEN | {"stop_token_ids": [0.5] * 3_000_000}
        ),
        "8 that send 8,000 messages and leave": _asking(8, _CHAT, _chat_of(8_000), leaves=True),
        "1 whose reply has 500,000 logprobs": _asking(
            1, _COMPLETIONS, lambda _: wordy | {"max_tokens": 128}, once=True
        ),
    }


def _time_neighbour(server: Server, seconds: float, goes_on: Callable[[], bool]) -> tuple[list[float], int]:
    """Each request comes on a new connection. Also returns the server's peak memory."""
    waits, peak, start, data = [], 0, time.perf_counter(), _request(_COMPLETIONS, _ONE_TOKEN)
    while (elapsed := time.perf_counter() - start) < seconds or (goes_on() and elapsed < _PATIENCE_SECONDS):
        with server.connect(data) as connection:
            if (status := connection.recv(12)[9:]) != b"200":
                raise BenchmarkError(f"the one-token request got status {status.decode() or 'none'}")
        waits.append(time.perf_counter() - start - elapsed)
        peak = max(peak, server.process.memory_info().rss)
        time.sleep(0.05)
    return sorted(waits), peak


def run_abusers(server: Server, seconds: float) -> None:
    server.http.post(_COMPLETIONS, json=_ONE_TOKEN | {"regex": "a+"}).raise_for_status()  # warms it
    print("| Beside | One token: median, s | Worst, s | Memory gained, MB |\n|---|---|---|---|")
    too_slow = []
    abusers = _abusers()
    abusers["nobody"] = lambda _: contextlib.nullcontext(lambda: False)
    for name in dict.fromkeys(["nobody", *abusers]):
        before = server.process.memory_info().rss
        with abusers[name](server) as goes_on:
            waits, peak = _time_neighbour(server, seconds, goes_on)
        print(
            f"| {name} | {waits[len(waits) // 2]:.2f} | {waits[-1]:.2f} | {max(peak - before, 0) >> 20} |", flush=True
        )
        too_slow += [name] * (waits[-1] > _MOST_SECONDS)
        server.wait_for("queued_choices", 0)
    if too_slow:
        raise BenchmarkError(f"one token took over {_MOST_SECONDS:g} s beside: {'; '.join(too_slow)}")
    if (size := server.log.stat().st_size) > _MOST_LOG_BYTES:
        raise BenchmarkError(f"the server wrote {size} bytes of log")
    print(f"\nEvery one-token request was answered within {_MOST_SECONDS:g} s, and the log has {size} bytes.")
