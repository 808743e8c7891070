"""Temperature and cuts, judged by drawing the first token many times."""

import math
import operator
from dataclasses import asdict
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.odds import Sampler, is_plausible
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject
from framework.apps.reporting.traces import TokenKey, TracedToken, steps_of
from framework.contract.requests import InferRequest
from framework.contract.responses import ChatCompletionResponse

_DRAWS = 128
_RANKS = (1, 2, 3, 4, 5, 10, 20)
_HIDDEN_TOP_K = 50  # transformers' default; llama.cpp and Ollama have 40


@check("Temperature 0 takes the likeliest token, every time.", "temperature")
def greedy(subject: Subject) -> None:
    if subject.has_candidates:
        for request in subject.prompts[:2]:
            for at, step in enumerate(steps_of(subject.ask(request, temperature=0, **subject.with_candidates))):
                best = max(step.top.values(), default=-math.inf)
                expect((step.logprob or 0) >= best - 1e-3, f"token {at} had the logprob {step.logprob}, not {best}")
        return
    # Short, so that rounding has few ties to decide.
    first, second = (
        [subject.ask(request, temperature=0, max_tokens=3, **subject.seeded(seed)).text for request in subject.prompts]
        for seed in (1, 2)
    )
    expect(any(map(operator.eq, first, second)), f"no greedy answer repeated: {first}, then {second}")


@check("Samples follow the model's distribution, divided by the temperature.", "temperature")
def temperature(subject: Subject) -> None:
    cold, hot = (_variety(subject, temperature=value) for value in (0.01, 1.5))
    if hot <= cold and subject.accepts(temperature=1e-6):  # a random model's logits may be closer than 0.01
        cold = _variety(subject, temperature=1e-6)
    expect(hot > cold, f"temperature 1.5 gave {hot} distinct answers, and one near 0 gave {cold}")
    if subject.has_candidates:
        _expect_draws(subject, Sampler())
        _expect_draws(subject, Sampler(temperature=0.5))


@check("With no cut asked for, samples come from the whole vocabulary.", "temperature", "top_k")
def whole_vocabulary(subject: Subject) -> None:
    request, step = _open_prompt(subject, to_cut=False)
    if sum(map(math.exp, step.top.values())) > 0.9:
        raise Unobservable("the model is too sure of its next token")
    distinct = len(set(_draw(subject, request, _DRAWS, temperature=2.0)))
    expect(distinct > _HIDDEN_TOP_K, f"{_DRAWS} draws at temperature 2 gave only {distinct} distinct tokens")


@check("top_k keeps the k likeliest tokens.", "top_k")
def top_k(subject: Subject) -> None:
    _expect_greedy(subject, top_k=1)
    if subject.has_candidates:
        _expect_draws(subject, Sampler(top_k=3))


@check("top_p keeps the fewest likeliest tokens that hold that much.", "top_p")
def top_p(subject: Subject) -> None:
    _expect_greedy(subject, top_p=1e-6)  # less than the likeliest token has, however flat the distribution
    if subject.has_candidates:
        first, second, *_ = map(math.exp, _open_prompt(subject)[1].top.values())
        _expect_draws(subject, Sampler(top_p=first + second / 2))


@check("min_p keeps the tokens that are that likely next to the best.", "min_p")
def min_p(subject: Subject) -> None:
    _expect_greedy(subject, min_p=0.999)
    if subject.has_candidates:
        _expect_draws(subject, Sampler(min_p=_ratio_below(_open_prompt(subject)[1], rank=3)))


@check("The temperature acts first, then top_k, then top_p and min_p.", "temperature", "top_k", "top_p", "min_p")
def sampling_order(subject: Subject) -> None:
    step = _open_prompt(subject)[1]
    first, second, *_ = map(math.exp, step.top.values())
    samplers = [
        # In the right order this leaves one token. Judged before the top_k cut, top_p would leave two.
        Sampler(top_k=2, top_p=0.9 * first / (first + second)),
        Sampler(temperature=0.5, top_p=first + second / 2),
        Sampler(temperature=0.5, min_p=_ratio_below(step, rank=4)),
    ]
    usable = [sampler for sampler in samplers if subject.accepts(**_fields(sampler))]
    if not usable:
        raise Unobservable("the engine takes no two of these options")
    subject.for_each(usable, lambda sampler: _expect_draws(subject, sampler))


def _variety(subject: Subject, **fields: Any) -> int:
    """How many distinct answers some samples have. Short ones, so that even cold samples seldom meet a tie."""
    return sum(
        len({response.text for response in subject.samples(request, 8, max_tokens=3, **fields)})
        for request in subject.prompts[:2]
    )


def _expect_greedy(subject: Subject, **cut: Any) -> None:
    """Needs no logprobs: a cut that leaves one token gives the greedy answer, at any temperature."""

    def test(request: InferRequest, baseline: ChatCompletionResponse) -> None:
        response = subject.ask(request, temperature=1.0, **subject.seeded(1), **cut)
        if not _leaves_at_a_tie(baseline, response):
            subject.expect_same(baseline, response, f"with {cut}")

    subject.ask(subject.prompts[0], temperature=1.0, max_tokens=1, **cut)
    try:
        subject.on_a_steady_prompt(test)
    except Unobservable:
        if not subject.has_candidates:  # or else the draws will tell
            raise


def _leaves_at_a_tie(baseline: ChatCompletionResponse, response: ChatCompletionResponse) -> bool:
    """Tokens that tie at a cut all stay."""
    for step, other in zip(steps_of(baseline), steps_of(response), strict=False):
        if step.key != other.key:
            return step.logprob is not None and step.logprob - step.top.get(other.key, -math.inf) <= 0.002
    return False


def _open_prompt(subject: Subject, *, to_cut: bool = True) -> tuple[InferRequest, TracedToken]:
    """The prompt whose next token the model is least sure of, and for a cut, one with a clear favourite."""
    if not subject.has_candidates:
        raise Unobservable("the engine reports no top_logprobs")
    steps = [(request, step) for request in subject.prompts for step in steps_of(subject.first_token(request))]

    def drawback(step: TracedToken) -> tuple[bool, float]:
        first, second, *_ = step.top.values()
        return to_cut and first - second <= 2 * subject.tolerance, first

    return min(((request, step) for request, step in steps if len(step.top) > 1), key=lambda pair: drawback(pair[1]))


def _ratio_below(step: TracedToken, rank: int) -> float:
    """A min_p that falls between the candidate of this rank and the next."""
    values = list(step.top.values())[: rank + 1]
    return math.exp((values[-2] + values[-1]) / 2 - values[0])


def _fields(sampler: Sampler) -> dict[str, Any]:
    neutral = asdict(Sampler())
    return {name: value for name, value in asdict(sampler).items() if name == "temperature" or value != neutral[name]}


def _draw(subject: Subject, request: InferRequest, count: int, **fields: Any) -> list[TokenKey | None]:
    has_ids = bool(subject.first_token(request).choices[0].token_ids)
    responses = subject.samples(request, count, max_tokens=1, logprobs=not has_ids, **fields)
    return [steps[0].key if (steps := steps_of(response)) else None for response in responses]


def _expect_draws(subject: Subject, sampler: Sampler) -> None:
    request, step = _open_prompt(subject, to_cut=sampler != Sampler(sampler.temperature))
    drawn = _draw(subject, request, _DRAWS, **_fields(sampler))
    keys, logprobs = list(step.top), list(step.top.values())
    for rank in (rank for rank in _RANKS if rank <= len(keys)):
        hits = sum(key in keys[:rank] for key in drawn)
        low, high = sampler.share_range(logprobs, rank, subject.tolerance)
        expect(
            is_plausible(hits, _DRAWS, (low, high)),
            f"with {_fields(sampler)}, {hits} of {_DRAWS} draws were among the {rank} likeliest tokens, "
            f"where {low:.0%} to {high:.0%} should be",
        )
