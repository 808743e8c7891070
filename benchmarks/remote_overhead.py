"""How much time the framework adds to a bare httpx client's, on a llama.cpp or vLLM server that is already running.

The clients take turns, round by round, with the same prompts and the same number of tokens out.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx2

from benchmarks.checkpoint import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError
from benchmarks.machine import cpu_name
from framework import InferEngine, InferError, load_engine

BARE = "bare httpx"


@dataclass(frozen=True)
class Work:
    prompts: list[str]
    tokens: int
    stream: bool

    @property
    def fields(self) -> dict[str, Any]:
        return {"max_tokens": self.tokens, "temperature": 0, "ignore_eos": True, "stream": self.stream}


class BareClient:
    """What one would write by hand: pooled connections to the chat route, with no retries and no checks."""

    def __init__(self, runner: asyncio.Runner, base_url: str, concurrency: int) -> None:
        self._runner = runner
        self._client = httpx2.AsyncClient(base_url=f"{base_url}/v1", timeout=None)
        self._slots = asyncio.Semaphore(concurrency)
        self._model = runner.run(self._client.get("/models")).json()["data"][0]["id"]

    def run(self, work: Work) -> list[int]:
        async def ask_all() -> list[int]:
            return await asyncio.gather(*(self._ask(prompt, work) for prompt in work.prompts))

        return self._runner.run(ask_all())

    def close(self) -> None:
        self._runner.run(self._client.aclose())

    async def _ask(self, prompt: str, work: Work) -> int:
        body = {"model": self._model, "messages": [{"role": "user", "content": prompt}], **work.fields}
        async with self._slots:
            if not work.stream:
                reply = (await self._client.post("/chat/completions", json=body)).raise_for_status().json()
                return int(reply["usage"]["completion_tokens"])
            body["stream_options"] = {"include_usage": True}
            async with self._client.stream("POST", "/chat/completions", json=body) as response:
                lines = response.raise_for_status().aiter_lines()
                events = [json.loads(line.removeprefix("data:")) async for line in lines if line.startswith("data: {")]
            return int(events[-1]["usage"]["completion_tokens"])


def run_engine(engine: InferEngine, work: Work) -> list[int]:
    results = engine.infer(work.prompts, work.fields, use_tqdm=False)
    return [(list(result)[-1] if work.stream else result).usage.completion_tokens for result in results]


def measure(client: Callable[[Work], list[int]], work: Work) -> tuple[float, float]:
    """Seconds on the clock, and of this process's CPU."""
    start, start_cpu = time.perf_counter(), time.process_time()
    lengths = client(work)
    if lengths != [work.tokens] * len(work.prompts):
        raise BenchmarkError(f"expected {len(work.prompts)} outputs of {work.tokens} tokens, got {lengths}")
    return time.perf_counter() - start, time.process_time() - start_cpu


def compare(clients: dict[str, Callable[[Work], list[int]]], work: Work, rounds: int) -> None:
    names = list(clients)
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for name in names:
        measure(clients[name], work)  # warms the connections and the server's cache
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            timings[name].append(measure(clients[name], work))
    for name, own in timings.items():
        ratios = [mine[0] / bare[0] for mine, bare in zip(own, timings[BARE], strict=True)]
        seconds, cpu = (statistics.median(column) for column in zip(*own, strict=True))
        ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        replies = "streamed" if work.stream else "whole"
        print(f"| {replies} | {name} | {seconds:.2f} | {ratio} | {1000 * cpu / len(work.prompts):.1f} |", flush=True)


def run(args: argparse.Namespace) -> None:
    base_url = args.base_url.rstrip("/").removesuffix("/v1")
    prompts = [f"Describe river number {number} in detail." for number in range(args.requests)]
    load = functools.partial(load_engine, args.model, base_url=base_url, max_concurrency=args.concurrency)
    with (
        load() as with_ids,
        load(tokenizer=False) as with_text,
        asyncio.Runner() as runner,
        contextlib.closing(BareClient(runner, base_url, args.concurrency)) as bare,
    ):
        clients: dict[str, Callable[[Work], list[int]]] = {
            BARE: bare.run,
            "framework, ids": functools.partial(run_engine, with_ids),
            "framework, chat route": functools.partial(run_engine, with_text),
        }
        print(f"{with_ids.info.model} on server version {with_ids.info.version}; {cpu_name()}")
        print(f"{args.requests} requests of {args.tokens} tokens, {args.concurrency} at a time, {args.rounds} rounds\n")
        print(
            "| Replies | Client | Seconds | Ratio to bare: median (range) | Client CPU ms a request |\n"
            + "|---" * 5
            + "|"
        )
        for stream in (False, True):
            compare(clients, Work(prompts, args.tokens, stream), args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote_overhead", description=__doc__)
    parser.add_argument("base_url")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="its hub id or folder (default: %(default)s)")
    for name, default in {"requests": 8, "tokens": 32, "concurrency": 4, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.requests, args.tokens, args.concurrency, args.rounds) < 1:
        parser.error("every count must be at least 1")
    try:
        run(args)
    except (BenchmarkError, InferError, httpx2.HTTPError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
