"""Runs workloads on one engine, and goes on past those that it cannot run."""

import random
import time
from collections.abc import Callable, Sequence

from framework.apps.bench.cpu import cpu_name
from framework.apps.bench.memory import PeakMemory
from framework.apps.bench.report import BenchReport, Figure, Latency, WorkloadResult
from framework.apps.bench.texts import DATA_FLAGS, Texts
from framework.apps.bench.timing import time_streamed, time_whole
from framework.apps.bench.workloads import WORKLOADS, Workload
from framework.apps.reporting.records import EngineSummary
from framework.contract.base import BaseInferEngine
from framework.contract.errors import InferError, InvalidRequestError, UnsupportedError, one_line, unknown_name
from framework.contract.requests import InferRequest
from framework.runtime.bare import as_engine
from framework.runtime.engine import InferEngine

_WARM_UP_FACTOR = 8


def select(names: Sequence[str], texts: Texts) -> list[Workload]:
    """With no names, all of them."""
    for name in names:
        if name not in WORKLOADS:
            raise InvalidRequestError(unknown_name("workload", name, list(WORKLOADS)))
        if texts.lacks(WORKLOADS[name]):
            raise InvalidRequestError(f"the {name} workload needs {DATA_FLAGS[name]}")
    return [WORKLOADS[name] for name in dict.fromkeys(names or WORKLOADS)]


def benchmark(
    load: Callable[[], BaseInferEngine],
    workloads: Sequence[Workload],
    texts: Texts,
    *,
    rounds: int,
    shorten: int = 1,
    on_start: Callable[[str], object] = lambda name: None,
) -> BenchReport:
    start = time.perf_counter()
    engine = as_engine(load())
    load_seconds = time.perf_counter() - start
    results, skipped, failed = [], {}, {}
    with engine:
        for workload in workloads:
            if texts.lacks(workload):
                skipped[workload.name] = f"it needs {DATA_FLAGS[workload.name]}"
                continue
            on_start(workload.name)
            try:
                results.append(_measure(engine, workload.shortened(shorten), texts, rounds))
            except (InvalidRequestError, UnsupportedError) as error:
                skipped[workload.name] = one_line(error)
            except InferError as error:
                failed[workload.name] = one_line(error)
    return BenchReport(
        engine=EngineSummary.of(engine),
        cpu=cpu_name(),
        threads=engine.info.threads,
        rounds=rounds,
        shortened_by=shorten,
        load_seconds=load_seconds,
        workloads=results,
        skipped=skipped,
        failed=failed,
    )


def _measure(engine: InferEngine, workload: Workload, texts: Texts, rounds: int) -> WorkloadResult:
    """Each round runs twice: whole for its figure, since reading chunks takes time, and streamed for its latencies."""
    rng = random.Random()  # unseeded, or a server would have the prompts cached from the last command

    def requests(workload: Workload) -> list[InferRequest]:
        if workload.prompt_tokens is None:
            return [InferRequest(messages) for messages in texts.conversations(workload, rng)]
        if engine.model_text is None:
            raise UnsupportedError("it sends token ids, and this engine has no tokenizer; give -o tokenizer=NAME")
        needed, context = workload.prompt_tokens + workload.output_tokens, engine.info.max_model_len
        if 0 < context < needed:
            raise UnsupportedError(f"it takes {needed} tokens, and the context holds {context}")
        vocab_size = min(engine.model_text.vocab_size, len(engine.model_text.tokenizer))
        return [InferRequest(prompt_token_ids=ids) for ids in workload.random_prompts(vocab_size, rng)]

    requests(workload)  # refuses before the warm-up
    warm_up = workload.shortened(_WARM_UP_FACTOR)
    time_whole(engine, warm_up, requests(warm_up))
    figures: dict[str, list[float]] = {}
    firsts, gaps = [], []
    with PeakMemory() as memory:
        for _ in range(rounds):
            run, usages = time_whole(engine, workload, requests(workload))
            streamed = time_streamed(engine, workload, requests(workload))
            firsts += streamed.first_token_seconds
            gaps += streamed.gap_seconds
            # Only a stream shows where the prompt's time ends, on every backend.
            for unit, value in workload.figures(streamed.run if workload.counted == "both" else run).items():
                figures.setdefault(unit, []).append(value)
    return WorkloadResult(
        name=workload.name,
        requests=workload.requests,
        figures={unit: Figure.of(values) for unit, values in figures.items()},
        time_to_first_token=Latency.of(firsts),
        time_between_tokens=Latency.of(gaps),
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        cached_tokens=sum(usage.prompt_tokens_details.cached_tokens for usage in usages),
        output_tokens=sum(run.lengths),
        peak_memory_bytes=memory.bytes,
    )
