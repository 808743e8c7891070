"""Scoring given tokens. The reference is what the engine reported while it wrote them."""

import math
from collections.abc import Sequence

from framework.apps.conformance.check import check
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject, from_ids
from framework.apps.reporting.traces import TracedToken, steps_of
from framework.contract.responses import ChatCompletionResponse, TokenLogprob

_SCORED = 6  # tokens


@check("prompt_logprobs has each prompt token's logprob from prompt_logprobs_start on.", "prompt_logprobs")
def prompt_logprobs(subject: Subject) -> None:
    subject.ask(subject.prompts[0], max_tokens=1, prompt_logprobs=0)
    prompt, written, steps = _own_answer(subject)
    for start in (0, len(prompt)):  # the second finds the prompt cached
        fields = {"prompt_logprobs": 0, "prompt_logprobs_start": start}
        entries = subject.ask(from_ids(prompt + written), max_tokens=1, **fields).prompt_logprobs or []
        count, first = len(prompt) + len(written), max(start, 1)
        expect(len(entries) == count, f"a prompt of {count} tokens came with {len(entries)} logprobs")
        scored = [at for at, entry in enumerate(entries) if entry is not None]
        expect(scored == [*range(first, count)], f"from position {start}, those with a logprob were {scored}")
        _expect_as_written(subject, entries[len(prompt) :], steps)


@check("max_tokens=0 writes nothing, and still scores the prompt.")
def no_tokens(subject: Subject) -> None:
    request = subject.prompts[0]
    scoring = {"prompt_logprobs": 0} if subject.accepts(prompt_logprobs=0) else {}
    response = subject.ask(request, max_tokens=0, **scoring)
    choice, count = response.choices[0], response.usage.completion_tokens
    expect(not (response.text or choice.token_ids or count), f"it wrote {response.text!r}, as {count} tokens")
    expect(choice.finish_reason == "length", f"the finish reason was {choice.finish_reason!r}")
    expect(not scoring or response.prompt_logprobs, "the prompt's logprobs were left out")


@check("score gives each continuation the logprobs that generating it reported.", "logprobs")
def scoring(subject: Subject) -> None:
    engine = subject.engine
    engine.score([("Once upon a", " time")])
    prompt, written, steps = _own_answer(subject)
    whole, rest = engine.score([(prompt, written), (prompt + written[:1], written[1:])])
    for score, expected in ((whole, steps), (rest, steps[1:])):
        _expect_as_written(subject, score.tokens, expected)
        total = math.fsum(token.logprob for token in score.tokens)
        expect(abs(score.logprob - total) <= 1e-4, f"the tokens' logprobs add up to {total}, not {score.logprob}")

    first, margin = steps[0], 2 * subject.tolerance
    unlikely = [key for key, value in first.top.items() if value < (first.logprob or 0) - margin]
    if whole.is_greedy is None or not unlikely:
        return
    if len(unlikely) == len(first.top) - 1:  # with no near tie
        (best,) = engine.score([(prompt, written[:1])])
        expect(best.is_greedy, "the likeliest token was not is_greedy")
    (other,) = engine.score([(prompt, [int(unlikely[0])])])
    expect(not other.is_greedy, "a token that is not the likeliest was is_greedy")


def _own_answer(subject: Subject) -> tuple[list[int], list[int], list[TracedToken]]:
    """A prompt, the start of its greedy answer, and the steps of that. Some servers take only ids that a text gives."""
    if not subject.takes_ids:
        raise Unobservable("the engine does not take its own answer back as prompt ids")
    for length in (_SCORED, 2):
        for request in subject.prompts:
            baseline: ChatCompletionResponse = subject.baseline(request)
            prompt, written = baseline.prompt_token_ids or [], (baseline.choices[0].token_ids or [])[:length]
            steps = steps_of(baseline)[:length]
            if len(steps) > 1 and steps[0].logprob is not None and subject.accepts(from_ids(prompt + written)):
                return prompt, written, steps
    raise Unobservable("the engine gave no answer with logprobs that it takes back as prompt ids")


def _expect_as_written(subject: Subject, entries: Sequence[TokenLogprob | None], steps: Sequence[TracedToken]) -> None:
    found, expected = [entry and entry.token_id for entry in entries], [step.key for step in steps]
    expect(found == expected, f"the ids {expected} had the logprobs of {found}")
    for entry, step in zip(filter(None, entries), steps, strict=True):
        problem = f"token {entry.token_id} scored {entry.logprob}, and was written with {step.logprob}"
        expect(abs(entry.logprob - (step.logprob or 0)) <= subject.slack, problem)
