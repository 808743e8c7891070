"""Logprobs. The reference is a plain greedy request, where every server reports the model's own."""

import math
from collections.abc import Mapping
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.checks.answers import token_count
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject
from framework.apps.reporting.traces import TokenKey, TracedToken, steps_of

_OPTIONS = ("logprobs", "top_logprobs", "logprobs_mode")


@check("Each token has one finite logprob.")
def logprobs(subject: Subject) -> None:
    response = subject.ask(subject.prompts[0], max_tokens=8, logprobs=True)
    choice = response.choices[0]
    entries = choice.logprobs.content if choice.logprobs else []
    count = token_count(response)
    # A server that reports no ids may count the EOS and not list it.
    unlisted_eos = not choice.token_ids and choice.finish_reason == "stop" and len(entries) == count - 1
    expect(len(entries) == count or unlisted_eos, f"{count} tokens came with {len(entries)} logprobs")
    for entry in entries:
        expect(-math.inf < entry.logprob <= 1e-4, f"{entry.token!r} had the logprob {entry.logprob}")
    ids = [entry.token_id for entry in entries]
    expect(not choice.token_ids or ids == choice.token_ids, f"the ids {choice.token_ids} had the logprobs of {ids}")


@check("top_logprobs lists that many distinct tokens, best first, and agrees with the chosen token's logprob.")
def top_logprobs(subject: Subject) -> None:
    response = subject.ask(subject.prompts[0], max_tokens=8, logprobs=True, top_logprobs=4)
    content = response.choices[0].logprobs.content if response.choices[0].logprobs else []
    expect(content, "there were no logprobs")
    for entry, step in zip(content, steps_of(response), strict=True):
        values = [candidate.logprob for candidate in entry.top_logprobs]
        expect(len(values) == 4, f"top_logprobs=4 gave {len(values)} candidates")
        expect(entry.token_id is None or len(step.top) == 4, "a candidate was listed twice")
        expect(values == sorted(values, reverse=True), f"the candidates were out of order: {values}")
        expect(all(-math.inf < value <= 1e-4 for value in values), f"the candidates had the logprobs {values}")
        expect(sum(map(math.exp, values)) <= 1.02, f"the candidates' probabilities add up to more than 1: {values}")
        listed = step.top.get(step.key, entry.logprob)
        expect(abs(listed - entry.logprob) <= 1e-3, f"{entry.token!r} had both {entry.logprob} and {listed}")


@check("Logprobs are the model's own, whatever the temperature, cuts, penalties and bias.", *_OPTIONS)
def raw_logprobs(subject: Subject) -> None:
    reference = _reference(subject)
    wishes: list[dict[str, Any]] = [
        {"temperature": 0.25},
        {"temperature": 2.0},
        {"temperature": 1.0, "top_k": 2},
        {"temperature": 1.0, "top_p": 0.05},
        {"repetition_penalty": 2.0},
    ]
    if isinstance(reference.key, int):
        wishes.append({"logit_bias": {reference.key: -10.0}})
    usable = [wish for wish in wishes if subject.accepts(**wish, **subject.with_candidates)]
    if not usable:
        raise Unobservable("the engine takes logprobs with no option that could change them")

    def test(fields: dict[str, Any]) -> None:
        _expect_logprobs(_first_step(subject, **fields), reference.top, subject.tolerance, f"with {fields}")

    subject.for_each(usable, test)


@check("logprobs_mode='tempered' divides the logits by the temperature, and makes no cut.", *_OPTIONS)
def tempered_logprobs(subject: Subject) -> None:
    cut = {"top_k": 2} if subject.accepts(top_k=2) else {}
    step = _first_step(subject, temperature=0.5, logprobs_mode="tempered", **cut)
    reference = _reference(subject)
    expect(len(step.top) > 2 and step.floor > -9000, "the candidates were cut")
    # The tail is unknown, and so the normaliser: only the gaps can be foretold.
    best = next(iter(reference.top))
    expect(best in step.top, "the likeliest token was not among the candidates")
    expected = {key: step.top[best] + 2 * (value - reference.top[best]) for key, value in reference.top.items()}
    _expect_logprobs(step, expected, 2 * subject.tolerance, "at temperature 0.5")


@check("logprobs_mode='processed' gives the distribution that was sampled from.", *_OPTIONS)
def processed_logprobs(subject: Subject) -> None:
    step = _first_step(subject, temperature=0.5, top_k=3, logprobs_mode="processed")
    reference = _reference(subject)
    kept = [key for key, value in step.top.items() if value > -9000]
    total = sum(math.exp(step.top[key]) for key in kept)
    expect(abs(total - 1) <= 0.02, f"with top_k=3 the candidates' probabilities add up to {total:.3f}")
    weights = {key: 2 * reference.top.get(key, reference.floor) for key in kept}
    normaliser = math.log(sum(map(math.exp, weights.values())))
    expected = {key: weight - normaliser for key, weight in weights.items()}
    _expect_logprobs(step, expected, 2 * subject.tolerance, "at temperature 0.5 with top_k=3")


@check("A token has the same logprobs whether the tokens before it were generated or given in the prompt.")
def decoding_matches_prefill(subject: Subject) -> None:
    _reference(subject)
    baseline = subject.baseline(subject.prompts[0])
    replayed = subject.replayed_steps(baseline)
    if not any(replayed[1:]):
        raise Unobservable("the engine does not take its own answer back as prompt ids")
    for at, (step, given) in enumerate(zip(steps_of(baseline), replayed, strict=True)):
        if given is not None:
            likeliest = TracedToken(step.key, step.logprob, dict(list(step.top.items())[:3]))
            _expect_logprobs(likeliest, given.top, subject.slack, f"while generating token {at}")


def _reference(subject: Subject) -> TracedToken:
    if not subject.has_candidates:
        raise Unobservable("the engine reports no top_logprobs")
    return steps_of(subject.first_token(subject.prompts[0]))[0]


def _first_step(subject: Subject, **fields: Any) -> TracedToken:
    candidates = {"logprobs": True, **subject.with_candidates}
    steps = steps_of(subject.ask(subject.prompts[0], max_tokens=1, **subject.seeded(1), **candidates, **fields))
    if not steps:
        raise Unobservable("the answer ended before its first token")
    return steps[0]


def _expect_logprobs(step: TracedToken, expected: Mapping[TokenKey, float], slack: float, when: str) -> None:
    floor = min(expected.values())
    for key, value in {**step.top, step.key: step.logprob}.items():
        if value is None:
            continue
        if key in expected:
            expect(
                abs(value - expected[key]) <= slack, f"{when}, token {key!r} had {value:.7g}, not {expected[key]:.7g}"
            )
        else:
            expect(value <= floor + slack, f"{when}, token {key!r} had {value:.3f}, not {floor:.3f} or less")
