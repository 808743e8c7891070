"""Many streaming clients on `framework-infer serve`, against the same requests in process.

The two sides take turns, round by round. In one workload a third of the clients hang up part of the way; in process
those requests ask for just the tokens that the client reads, so all work past a hang-up counts against the server.
It fails on any error status, any block left in use, or any answer that differs from the request's answer alone.

The second part times a one-token request beside each kind of abusive client, and fails if one takes over a second.
"""

import argparse
import asyncio
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import psutil

from benchmarks.checkpoint import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError
from benchmarks.machine import cpu_name
from benchmarks.server_abuse import MAX_QUEUE, Server, run_abusers
from framework import BaseInferEngine, InferError, load_engine

_SETTLING_SECONDS = 30
_CHUNK_END = b"\n\n\r\n"  # HTTP's framing falls between events, on lines of its own
_TOKEN_MARK = b'"token_ids":['  # once in each token's event


@dataclass(frozen=True)
class Client:
    number: int
    asks: int  # tokens
    reads: int

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"Describe river number {self.number} in detail."}]

    def config(self, tokens: int) -> dict[str, Any]:
        return {"max_tokens": tokens, "temperature": 0.8, "seed": self.number, "ignore_eos": True}


class Reader(asyncio.Protocol):
    """It only keeps the bytes, since it shares the cores with the server."""

    def __init__(self, client: Client) -> None:
        self.data = bytearray()
        self.ended = asyncio.get_running_loop().create_future()
        self._client = client

    def connection_made(self, transport: Any) -> None:
        client, self._transport = self._client, transport
        fields = {"messages": client.messages, "stream": True, "return_token_ids": True, **client.config(client.asks)}
        body = json.dumps(fields)
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        transport.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def data_received(self, data: bytes) -> None:
        self.data += data
        client = self._client
        if client.reads < client.asks and data.endswith(_CHUNK_END) and self.data.count(_TOKEN_MARK) >= client.reads:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set_result(None)

    def token_ids(self) -> list[int]:
        head, _, body = self.data.decode().partition("\r\n\r\n")
        events = [json.loads(line.removeprefix("data:")) for line in body.splitlines() if line.startswith("data: {")]
        if " 200 " not in head.partition("\r\n")[0] or any("error" in event for event in events):
            raise BenchmarkError(f"client {self._client.number} got an error: {head[:30]} {body[-300:]}")
        return [token for event in events for token in event["choices"][0].get("token_ids", ())][: self._client.reads]


@contextlib.contextmanager
def serving(model: str, options: dict[str, Any], *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "framework.apps.cli", "serve", "--port=0", "--backend=native", "-m", model, *flags]
    command += [f"-o{name}={value}" for name, value in options.items()]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        try:
            log = Path(file.name)
            while not (ready := re.search(r"(?m)^serving .* at (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise BenchmarkError(f"the server did not start: {log.read_text().strip()[-300:]}")
                time.sleep(0.1)
            with httpx2.Client(base_url=ready[1], trust_env=False, timeout=60) as http:
                yield Server(http, psutil.Process(process.pid), log)
        finally:
            process.terminate()


def through_server(http: httpx2.Client, clients: Sequence[Client]) -> tuple[float, list[list[int]]]:
    async def read(client: Client) -> Reader:
        address = http.base_url.host, http.base_url.port or 80
        _, reader = await asyncio.get_running_loop().create_connection(lambda: Reader(client), *address)
        await reader.ended
        return reader

    async def read_all() -> list[Reader]:
        return await asyncio.gather(*map(read, clients))

    http.post("/flush_cache").raise_for_status()
    start = time.perf_counter()
    readers = asyncio.run(read_all())
    seconds = time.perf_counter() - start
    while blocks := float(re.findall(r"(?m)^framework_infer_engine_used_blocks (.*)", http.get("/metrics").text)[0]):
        if time.perf_counter() > start + seconds + _SETTLING_SECONDS:
            raise BenchmarkError(f"{blocks:g} blocks are still in use")
        time.sleep(0.1)
    return seconds, [reader.token_ids() for reader in readers]


def in_process(engine: Any, clients: Sequence[Client]) -> tuple[float, list[list[int]]]:
    engine.flush_cache()
    requests, configs = [each.messages for each in clients], [each.config(each.reads) for each in clients]
    start = time.perf_counter()
    responses = engine.infer(requests, configs, use_tqdm=False)
    return time.perf_counter() - start, [response.choices[0].token_ids for response in responses]


def compare(
    engine: BaseInferEngine, http: httpx2.Client, clients: Sequence[Client], alone: Sequence[list[int]], rounds: int
) -> str:
    sides = [lambda: in_process(engine, clients), lambda: through_server(http, clients)]
    tokens = sum(client.reads for client in clients)
    rates: list[list[float]] = [[], []]
    for index in range(rounds):
        for side in (index % 2, 1 - index % 2):
            seconds, answers = sides[side]()
            for client, answer in zip(clients, answers, strict=True):
                if answer != alone[client.number][: client.reads]:
                    raise BenchmarkError(f"client {client.number}'s answer differs from its answer alone")
            rates[side].append(tokens / seconds)
    ratios = [served / own for own, served in zip(*rates, strict=True)]
    own, served = map(statistics.median, rates)
    return f"{own:.0f} | {served:.0f} | {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def run(args: argparse.Namespace) -> None:
    options: dict[str, Any] = {"threads": args.threads} if args.threads else {}
    if args.only != "abuse":
        run_load(args, options)
    if args.only != "load":
        with serving(args.model, options, f"--max-queue={MAX_QUEUE}") as server:
            print(f"{args.model}; {cpu_name()}\n{args.abuse_seconds} s beside each abusive client\n")
            run_abusers(server, args.abuse_seconds)


def run_load(args: argparse.Namespace, options: dict[str, Any]) -> None:
    length = args.tokens
    staying = [Client(number, length, length) for number in range(args.clients)]
    leaving = [each if each.number % 3 else Client(each.number, length, 1 + each.number % length) for each in staying]
    with load_engine(args.model, "native", **options) as engine, serving(args.model, options) as server:
        http = server.http
        print(f"{args.model}; {cpu_name()}\n{args.clients} clients of {length} tokens, {args.rounds} rounds\n")
        alone = [in_process(engine, [client])[1][0] for client in staying]
        through_server(http, [Client(number, 2, 2) for number in range(args.clients)])  # warms it
        print("| Clients | In process, tokens/s | Served, tokens/s | Ratio: median (range) |\n|---|---|---|---|")
        for name, clients in {"all stay": staying, "a third leave": leaving}.items():
            print(f"| {name} | {compare(engine, http, clients, alone, args.rounds)} |", flush=True)
    print("\nNo error, no block left in use, and each answer equal to its answer alone.\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server_load", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="its hub id or folder (default: %(default)s)")
    parser.add_argument("--threads", type=int, help="of each engine (default: the engine's own)")
    parser.add_argument("--only", choices=["load", "abuse"], help="run one of the two parts")
    for name, default in {"clients": 128, "tokens": 64, "rounds": 3, "abuse-seconds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.clients, args.tokens, args.rounds, args.abuse_seconds) < 1:
        parser.error("every count must be at least 1")
    try:
        run(args)
    except (BenchmarkError, InferError, httpx2.HTTPError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
