"""The ways an answer ends."""

from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.checks.answers import token_count
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject, chat
from framework.contract.requests import InferRequest
from framework.contract.responses import ChatCompletionResponse

_SHORT_QUESTIONS = ("Answer with one word: what colour is snow?", "Say hello.")


@check("A stop string ends the answer and is removed; the earliest in the text wins.", "stop")
def stop(subject: Subject) -> None:
    def test(request: InferRequest, baseline: ChatCompletionResponse) -> None:
        start, text = stop_within(baseline.text)
        # The one listed first ends at the same place but starts later, so list order would leave a character behind.
        for stops in ([text], [text[1:], text]):
            response = subject.ask(request, stop=stops)
            choice = response.choices[0]
            subject.expect_text(baseline, choice.token_ids, response.text, baseline.text[:start], f"with stop={stops}")
            expect(choice.finish_reason == "stop", f"a stop string ended the answer with {choice.finish_reason!r}")
            expect(choice.stop_reason in (None, text), f"{text!r} ended it, but stop_reason was {choice.stop_reason!r}")

    subject.on_a_steady_prompt(test)


@check("include_stop_str_in_output keeps the stop string, and nothing after it.", "stop")
def include_stop(subject: Subject) -> None:
    def test(request: InferRequest, baseline: ChatCompletionResponse) -> None:
        start, text = stop_within(baseline.text)
        response = subject.ask(request, stop=[text], include_stop_str_in_output=True)
        expected = baseline.text[:start] + text
        subject.expect_text(baseline, response.choices[0].token_ids, response.text, expected, f"with stop={text!r}")

    subject.on_a_steady_prompt(test)


@check("A stop id ends the answer, and stays as its last id.", "stop_token_ids")
def stop_token_ids(subject: Subject) -> None:
    def test(request: InferRequest, baseline: ChatCompletionResponse) -> None:
        written = list(baseline.choices[0].token_ids or ())
        if len(written) < 4:
            raise Unobservable("the engine reports no ids, or its answers are too short")
        expected = written[: written.index(written[2]) + 1]
        choice = subject.ask(request, stop_token_ids=expected[-1:]).choices[0]
        subject.expect_same_path(baseline, choice.token_ids, "with a stop id")
        expect(choice.token_ids == expected, f"the ids were {choice.token_ids}, not {expected}")
        expect(choice.finish_reason == "stop", f"a stop id ended the answer with {choice.finish_reason!r}")

    subject.on_a_steady_prompt(test)


@check("Every EOS id ends the answer with 'stop', and stays out of the text.")
def eos(subject: Subject) -> None:
    if not (forcing := _forcing_eos(subject)):
        raise Unobservable("the EOS ids are unknown, or the engine takes no logit_bias")
    for fields in forcing:
        response = subject.ask(subject.prompts[0], max_tokens=4, **fields)
        ending = (response.text, response.choices[0].finish_reason, token_count(response))
        lengths = (0, 1) if response.choices[0].token_ids is None else (1,)  # a server may leave EOS uncounted
        as_written = ending in [("", "stop", length) for length in lengths]
        expect(as_written, f"with {fields}, the text, finish reason and length were {ending}")


@check("With ignore_eos, the answer goes on past EOS.", "ignore_eos")
def ignore_eos(subject: Subject) -> None:
    subject.ask(subject.prompts[0], max_tokens=1, ignore_eos=True)
    request, fields, length = _ending_by_itself(subject)
    count = token_count(subject.ask(request, ignore_eos=True, max_tokens=length + 4, **fields))
    expect(count == length + 4, f"the answer ended after {count} of {length + 4} tokens")


@check("Nothing ends an answer before min_tokens.", "min_tokens")
def min_tokens(subject: Subject) -> None:
    subject.ask(subject.prompts[0], max_tokens=1, min_tokens=1)
    request, fields, length = _ending_by_itself(subject)
    response = subject.ask(request, min_tokens=length + 4, max_tokens=length + 8, **fields)
    count = token_count(response)
    expect(count >= length + 4, f"with min_tokens={length + 4}, the answer ended after {count} tokens")
    # EOS must be kept from being sampled, not merely written past.
    early = set((response.choices[0].token_ids or ())[: length + 4]) & set(fields.get("logit_bias", ()))
    expect(not early, f"with min_tokens={length + 4}, EOS was sampled early and written past")


def stop_within(text: str) -> tuple[int, str]:
    """A part of the text that is long enough to span tokens, with its place. Its tail does not occur before it."""
    for length in (5, 3):
        for start in range(min(6, len(text) // 3), len(text) - length):
            part = text[start : start + length]
            if part.isprintable() and "\ufffd" not in part and text.find(part[1:]) == start + 1 and start:
                return start, part
    raise Unobservable("the answers hold no text that could serve as a stop string")


def _forcing_eos(subject: Subject) -> list[dict[str, Any]]:
    """For each EOS id, the fields that make it the first token."""
    if subject.tokenizer is None:
        return []
    eos_ids = subject.engine.preparer.prepare(subject.prompts[0], subject.config()).stop_ids
    forcing: list[dict[str, Any]] = [{"logit_bias": {token_id: 100}} for token_id in sorted(eos_ids)]
    return [fields for fields in forcing if subject.accepts(**fields)]


def _ending_by_itself(subject: Subject) -> tuple[InferRequest, dict[str, Any], int]:
    """A request and fields whose answer ends with EOS, and that answer's length."""
    cases = [(subject.prompts[0], fields) for fields in _forcing_eos(subject)]
    cases += [(chat(question), {}) for question in _SHORT_QUESTIONS if subject.accepts(chat(question))]
    for request, fields in cases:
        response = subject.ask(request, max_tokens=48, **fields)
        if response.choices[0].finish_reason == "stop":
            return request, fields, token_count(response)
    raise Unobservable("no answer could be brought to end with EOS")
