"""One timed pass over a workload, through the public API."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from framework.apps.bench.workloads import Run, Workload
from framework.contract.errors import EngineError, UnsupportedError
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.responses import UsageInfo
from framework.runtime.engine import InferEngine
from framework.runtime.handle import ChunkStream


@dataclass(frozen=True)
class Streamed:
    run: Run
    first_token_seconds: list[float]  # of each request
    gap_seconds: list[float]  # between one request's chunks, for all requests


def time_whole(
    engine: InferEngine, workload: Workload, requests: Sequence[InferRequest]
) -> tuple[Run, list[UsageInfo]]:
    _flush(engine)
    start = time.perf_counter()
    responses = engine.infer(requests, _config(workload, stream=False), use_tqdm=False)
    seconds = time.perf_counter() - start
    usages = [response.usage for response in responses]
    return Run(seconds, _checked_lengths(workload, usages)), usages


def time_streamed(engine: InferEngine, workload: Workload, requests: Sequence[InferRequest]) -> Streamed:
    _flush(engine)
    start = time.perf_counter()
    streams = engine.infer(requests, _config(workload, stream=True), use_tqdm=False)

    async def read_all() -> list[tuple[list[float], UsageInfo]]:
        return await asyncio.gather(*map(_read, streams))

    arrivals, usages = zip(*asyncio.run(read_all()), strict=True)
    firsts = [times[0] - start for times in arrivals]
    run = Run(max(times[-1] for times in arrivals) - start, _checked_lengths(workload, usages), max(firsts))
    return Streamed(run, firsts, [later - earlier for times in arrivals for earlier, later in pairwise(times)])


async def _read(stream: ChunkStream) -> tuple[list[float], UsageInfo]:
    """When each chunk of output came. A server that answers in text may end with one that has none."""
    times = []
    async for chunk in stream:
        if chunk.choices[0].token_ids or chunk.text or chunk.choices[0].delta.reasoning_content:
            times.append(time.perf_counter())
    assert chunk.usage is not None
    return times or [time.perf_counter()], chunk.usage


def _flush(engine: InferEngine) -> None:
    with contextlib.suppress(UnsupportedError):  # the report then shows how much the cache served
        engine.flush_cache()


def _config(workload: Workload, stream: bool) -> RequestConfig:
    """Names the neutral values too, so that a checkpoint's own defaults cannot change the work."""
    return RequestConfig(
        max_tokens=workload.output_tokens,
        ignore_eos=workload.ignore_eos,
        temperature=workload.temperature,
        top_p=workload.top_p,
        top_k=0,
        min_p=0,
        repetition_penalty=1,
        stream=stream,
    )


def _checked_lengths(workload: Workload, usages: Sequence[UsageInfo]) -> list[int]:
    lengths = [usage.completion_tokens for usage in usages]
    if problem := workload.wrong_lengths(lengths):
        raise EngineError(problem)
    return lengths
