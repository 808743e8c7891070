"""How much time the framework adds to a bare httpx client's, on a llama.cpp or vLLM server that is already running.

The clients take turns, round by round, with the same prompts and the same number of tokens out.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx2

from benchmarks.checkpoint import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError
from benchmarks.machine import cpu_name
from benchmarks.timing import (
    Ratio,
    add_counts,
    in_turns,
    median_seconds,
    print_header,
    print_row,
    run_command,
)
from framework import InferEngine, load_engine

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


def compare(clients: dict[str, Callable[[Work], list[int]]], work: Work, rounds: int) -> None:
    """A first round warms the connections and the server's cache."""
    runs = in_turns({name: functools.partial(client, work) for name, client in clients.items()}, rounds)
    for name, own in runs.items():
        for lengths in (each.result for each in own if each.result != [work.tokens] * len(work.prompts)):
            raise BenchmarkError(f"expected {len(work.prompts)} outputs of {work.tokens} tokens, got {lengths}")
        cpu = 1000 * statistics.median(each.cpu_seconds for each in own) / len(work.prompts)
        replies = "streamed" if work.stream else "whole"
        print_row(replies, name, f"{median_seconds(own):.2f}", Ratio.of(own, runs[BARE]), f"{cpu:.1f}")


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
        print_header("Replies", "Client", "Seconds", "Ratio to bare: median (range)", "Client CPU ms a request")
        for stream in (False, True):
            compare(clients, Work(prompts, args.tokens, stream), args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote_overhead", description=__doc__)
    parser.add_argument("base_url")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="its hub id or folder (default: %(default)s)")
    add_counts(parser, requests=8, tokens=32, concurrency=4, rounds=9)
    run_command(parser, run, httpx2.HTTPError)


if __name__ == "__main__":
    main()
