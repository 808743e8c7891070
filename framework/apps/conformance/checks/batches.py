"""Requests that share an engine do not change each other."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.checks.answers import token_count
from framework.apps.conformance.outcomes import Broken, Drift, NearTie, Unobservable, expect
from framework.apps.conformance.subject import Subject
from framework.apps.reporting.traces import steps_of
from framework.contract.errors import InferError
from framework.contract.responses import ChatCompletionResponse
from framework.runtime.engine import InferEngine

_LOUD_OPTIONS: dict[str, Any] = {"temperature": 1.5, "repetition_penalty": 1.8, "frequency_penalty": 1.5}


@check("Results come in the order of the requests, each with its own config.")
def batch_order(subject: Subject) -> None:
    limits = [8, 6, 4, 2]  # so that they finish in reverse
    responses = subject.infer(subject.prompts, [subject.config(max_tokens=limit) for limit in limits])
    for at, (request, limit, response) in enumerate(zip(subject.prompts, limits, responses, strict=True)):
        count, ended_early = token_count(response), response.choices[0].finish_reason == "stop"
        expect(count == limit or (count < limit and ended_early), f"result {at} had {count} tokens, not {limit}")
        expect(response.prompt_token_ids == subject.first_token(request).prompt_token_ids, f"result {at} is misplaced")


@check("A request's answer does not depend on its neighbours in a batch, or on their options.")
def batch_independence(subject: Subject) -> None:
    loud = subject.config(**{name: value for name, value in _LOUD_OPTIONS.items() if subject.accepts(**{name: value})})
    long = subject.prompt("The tide came in, and the tide went out. " * 2)
    plain = subject.config(**subject.with_candidates)
    responses = subject.infer([long, *subject.prompts, long], [loud, *[plain] * len(subject.prompts), loud])
    _expect_baselines(subject, responses[1:-1], "in a batch")


@check("Threads that share the engine each get their own answer.")
def threads(subject: Subject) -> None:
    config, requests = subject.config(**subject.with_candidates), subject.prompts
    pool = ThreadPoolExecutor(len(requests))
    try:
        responses = list(pool.map(lambda request: subject.infer([request], config)[0], requests))
    finally:
        pool.shutdown(wait=False)
    _expect_baselines(subject, responses, "from several threads")


@check("With return_exceptions, a bad request fails alone.")
def batch_errors(subject: Subject) -> None:
    subject.require_full("return_exceptions")
    good = subject.prompts[0]
    results = subject.infer([good, "", good], subject.config(max_tokens=2), return_exceptions=True)
    failed = [isinstance(result, InferError) for result in results]
    expect(failed == [False, True, False], f"of a good, a bad and a good request, these failed: {failed}")


@check("The caller's request and config are left as they were.")
def inputs_unchanged(subject: Subject) -> None:
    request, config = subject.prompts[0], subject.config(max_tokens=2)
    before = request.model_copy(deep=True), config.model_copy(deep=True)
    subject.infer([request], config)
    expect(request == before[0], "the request was changed")
    expect(config == before[1], "the config was changed")


@check("A cached prompt gets the same answer, and flush_cache forgets it.")
def prefix_cache(subject: Subject) -> None:
    request = subject.prompt("Rain fell on the harbour, and the boats stayed in. " * 2 + "Then")
    flushes = _flush(subject.engine)
    cold, warm = (subject.ask(request, max_tokens=4, **subject.with_candidates) for _ in range(2))
    if not _cached_tokens(warm):
        raise Unobservable("the engine reports no cached tokens")
    _expect_baseline(subject, cold, warm, "from the cache")
    if flushes and _flush(subject.engine):
        cached = _cached_tokens(subject.ask(request, max_tokens=1))
        expect(cached == 0, f"after flush_cache, {cached} prompt tokens were still cached")


def _flush(engine: InferEngine) -> bool:
    try:
        engine.flush_cache()
    except InferError:  # not supported, or a shared server is busy: either way it does not pretend
        return False
    return True


def _cached_tokens(response: ChatCompletionResponse) -> int:
    return response.usage.prompt_tokens_details.cached_tokens if response.usage else 0


def _expect_baselines(subject: Subject, responses: Sequence[ChatCompletionResponse], when: str) -> None:
    baselines = [subject.baseline(request) for request in subject.prompts]
    # Logprobs tell rounding from a fault. Without them, rounding may change some answers, but not how they all start.
    for baseline, response in zip(baselines, responses, strict=True):
        _expect_baseline(subject, baseline, response, when)
    alike = sum(map(_start_alike, baselines, responses))
    if alike < len(responses) / 2:
        subject.require_repeats()
        raise Broken(f"{when}, only {alike} of {len(responses)} answers began as they do alone")


def _start_alike(one: ChatCompletionResponse, other: ChatCompletionResponse) -> bool:
    first, second = steps_of(one), steps_of(other)
    return one.text[:8] == other.text[:8] or (bool(first and second) and second[0].key in list(first[0].top)[:3])


def _expect_baseline(
    subject: Subject, baseline: ChatCompletionResponse, response: ChatCompletionResponse, when: str
) -> None:
    for at, (alone, step) in enumerate(zip(steps_of(baseline), steps_of(response), strict=False)):
        value = step.logprob_of(alone.key)
        if alone.logprob is not None and value is not None:
            problem = f"{when}, token {at} had {value}, and alone {alone.logprob}"
            expect(abs(value - alone.logprob) <= subject.slack, problem)
        if step.key != alone.key:
            break
    with contextlib.suppress(Drift, NearTie):
        subject.expect_same(baseline, response, when)
