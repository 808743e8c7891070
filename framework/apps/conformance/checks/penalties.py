"""Penalties and bias. Each greedy choice is held against the plain logprobs at that position."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject, from_ids
from framework.apps.reporting.traces import TokenKey, TracedToken, keys_of, steps_of
from framework.contract.requests import InferRequest
from framework.contract.responses import ChatCompletionResponse

_REPETITIVE = ("plum plum plum plum plum", "tick tock tick tock tick", "the cat and the dog and the cat and")
_SOME_ID = 65  # an ordinary token in most vocabularies


@check("presence_penalty is subtracted once from each token of the output.", "presence_penalty")
def presence_penalty(subject: Subject) -> None:
    _expect_subtraction(subject, "presence_penalty", lambda count: min(count, 1))


@check("frequency_penalty is subtracted for each time a token is in the output.", "frequency_penalty")
def frequency_penalty(subject: Subject) -> None:
    _expect_subtraction(subject, "frequency_penalty", lambda count: count)


@check("repetition_penalty acts, and only against tokens already seen.", "repetition_penalty")
def repetition_penalty(subject: Subject) -> None:
    runs = list(_runs(subject, "repetition_penalty", (2.0, 2.0, 1.3)))
    _expect_an_effect(subject, runs, "repetition_penalty")
    for request, _, response in runs:
        if not (subject.has_candidates and response.prompt_token_ids and response.choices[0].token_ids):
            return
        # Its size depends on the logits, which logprobs do not give away. But it never lowers an unseen token.
        for written, chosen, plain in _against_plain(subject, request, response):
            at, seen = written.total(), {*response.prompt_token_ids, *written}
            best = max((value for key, value in plain.top.items() if key not in seen), default=None)
            own = plain.top.get(chosen, plain.floor)
            expect(
                best is None or own >= best - 2 * subject.tolerance, f"token {at} beat a likelier one never seen before"
            )


@check("repetition_penalty also counts the prompt's tokens.", "repetition_penalty")
def repetition_counts_prompt(subject: Subject) -> None:
    subject.ask(subject.prompts[0], repetition_penalty=2.0, max_tokens=1)
    cases = list(islice((case for case in _about_to_repeat(subject) if subject.accepts(case[0])), 12))
    if len(cases) < 2:
        raise Unobservable("found no prompts whose next token repeats one of theirs")
    responses = subject.ask_all([request for request, _ in cases], repetition_penalty=2.0, max_tokens=1)
    changed = sum(keys_of(steps_of(response)) != [key] for response, (_, key) in zip(responses, cases, strict=True))
    expect(changed, f"in {len(cases)} prompts about to repeat a token of theirs, a penalty of 2 changed no first token")


@check("logit_bias is added to a token's logit.", "logit_bias")
def logit_bias(subject: Subject) -> None:
    request = subject.prompts[0]
    plain = subject.first_token(request)
    steps = steps_of(plain)
    if not steps or not isinstance(steps[0].key, int):
        forced = [subject.ask(each, logit_bias={_SOME_ID: 100}, max_tokens=3).text for each in subject.prompts]
        expect(len(set(forced)) == 1, f"a bias of 100 on one token still gave the answers {forced}")
        return

    def first(bias: dict[Any, float]) -> TokenKey | None:
        response = subject.ask(request, logit_bias=bias, max_tokens=1, logprobs=not plain.choices[0].token_ids)
        return next(iter(keys_of(steps_of(response))), None)

    step = steps[0]
    expect(first({_SOME_ID: 100}) == _SOME_ID, "a bias of 100 did not force its token")
    expect(first({step.key: -100}) != step.key, "a bias of -100 did not ban its token")
    if len(step.top) > 1 and step.logprob is not None:
        rival, slack = list(step.top)[-1], 2 * subject.tolerance + 0.05
        gap = step.logprob - step.top[rival]
        expect(first({rival: gap + slack}) == rival, f"a bias of {gap + slack:.2f} did not close a gap of {gap:.2f}")
        expect(first({rival: gap - slack}) != rival, f"a bias of {gap - slack:.2f} closed a gap of {gap:.2f}")


def _runs(
    subject: Subject, option: str, values: Sequence[float]
) -> Iterator[tuple[InferRequest, float, ChatCompletionResponse]]:
    requests = [subject.prompt(_REPETITIVE[2]), *subject.prompts]
    for request, value in zip(requests, values, strict=False):
        tokens = {} if subject.first_token(request).choices[0].token_ids else subject.with_candidates
        yield request, value, subject.ask(request, temperature=0, **{option: value}, **tokens)


def _expect_an_effect(
    subject: Subject, runs: Sequence[tuple[InferRequest, float, ChatCompletionResponse]], option: str
) -> None:
    changed = any(response.text != subject.baseline(request).text for request, _, response in runs)
    expect(changed, f"{option} changed none of {len(runs)} greedy answers")


def _against_plain(
    subject: Subject, request: InferRequest, response: ChatCompletionResponse
) -> Iterator[tuple[Counter[TokenKey], TokenKey, TracedToken]]:
    """Where the plain logprobs can be had: the tokens written so far, the one chosen, and those logprobs."""
    keys = keys_of(steps_of(response))
    for at, (chosen, plain) in enumerate(zip(keys, subject.plain_steps(request, response), strict=False)):
        if plain is not None and plain.top:
            yield Counter(keys[:at]), chosen, plain


def _expect_subtraction(subject: Subject, option: str, times: Callable[[int], int]) -> None:
    # A negative penalty makes tokens recur, which is where once and each time part.
    runs = list(_runs(subject, option, (2.0, -2.0, 0.7, -0.7)))
    _expect_an_effect(subject, runs, option)
    for request, penalty, response in runs if subject.has_candidates else ():
        for counts, chosen, plain in _against_plain(subject, request, response):
            scores = {key: value - penalty * times(counts[key]) for key, value in plain.top.items()}
            own = scores.get(chosen, plain.floor - penalty * times(counts[chosen]))
            best = max(scores, key=scores.__getitem__)
            expect(
                own >= scores[best] - 2 * subject.tolerance,
                f"with {option}={penalty}, token {counts.total()} was {chosen!r} (written {counts[chosen]} times), "
                f"but {best!r} (written {counts[best]} times) should lead it by {scores[best] - own:.2f} or more",
            )


def _about_to_repeat(subject: Subject) -> Iterator[tuple[InferRequest, TokenKey]]:
    """Prompts whose greedy next token is one of their own, with a new token near enough for a penalty to show."""
    for request in [*map(subject.prompt, _REPETITIVE), *subject.prompts]:
        baseline = subject.baseline(request)
        before = list(baseline.prompt_token_ids or ())
        for at, step in enumerate(steps_of(baseline)[: None if subject.takes_ids else 1]):
            if not isinstance(step.key, int):
                return
            gaps = [(step.logprob or 0) - value for key, value in step.top.items() if key not in before]
            if step.key in before and (not step.top or (gaps and gaps[0] < 3)):
                yield (from_ids(before) if at else request), step.key
            before.append(step.key)
