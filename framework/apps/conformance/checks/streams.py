"""Streams say what the whole response says."""

import asyncio
from collections.abc import Sequence
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.checks.stops import stop_within
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject
from framework.apps.reporting.traces import bytes_of, steps_of
from framework.contract.requests import InferRequest
from framework.contract.responses import ChatCompletionResponse, ChatCompletionStreamResponse

_RARE_CHARACTERS = "\u07d0\U0001f99c"  # few vocabularies have a token for either


class _Joined:
    """One choice of a stream, put together."""

    def __init__(self, chunks: Sequence[ChatCompletionStreamResponse], index: int = 0) -> None:
        parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        self.text = "".join(part.delta.content or "" for part in parts)
        self.token_ids = [token_id for part in parts for token_id in part.token_ids or ()]
        self.entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        endings = [part.finish_reason for part in parts if part.finish_reason]
        expect(len(endings) == 1, f"choice {index} of the stream ended {len(endings)} times")
        expect(parts[-1].finish_reason, f"choice {index} of the stream went on after it had ended")
        self.finish_reason = endings[0]


@check("A stream joins to the response's text, ids and logprobs, and ends once.")
def stream_joins(subject: Subject) -> None:
    def test(request: InferRequest, baseline: ChatCompletionResponse) -> None:
        with_logprobs = bool(subject.with_candidates)
        joined, choice = _Joined(subject.chunks(request, logprobs=with_logprobs)), baseline.choices[0]
        subject.expect_text(baseline, joined.token_ids, joined.text, baseline.text, "streamed")
        expect(joined.token_ids == list(choice.token_ids or ()), "the stream's ids were not the response's")
        expect(joined.finish_reason == choice.finish_reason, f"the stream ended with {joined.finish_reason!r}")
        expected = [step.logprob for step in steps_of(baseline) if step.logprob is not None]
        expect(len(joined.entries) == len(expected), f"{len(joined.entries)} of {len(expected)} logprobs were streamed")
        for at, (entry, value) in enumerate(zip(joined.entries, expected, strict=True)):
            close = abs(entry.logprob - value) <= subject.slack
            expect(close, f"token {at} had the logprob {entry.logprob} in the stream, not {value}")

    subject.on_a_steady_prompt(test)


@check("No part of a stop string is streamed.", "stop")
def stream_hides_stop(subject: Subject) -> None:
    def test(request: InferRequest, baseline: ChatCompletionResponse) -> None:
        start, text = stop_within(baseline.text)
        joined = _Joined(subject.chunks(request, stop=[text]))
        subject.expect_text(baseline, joined.token_ids, joined.text, baseline.text[:start], f"with stop={text!r}")
        # What was held back as a possible stop must come out once the answer ends.
        joined = _Joined(subject.chunks(request, stop=[baseline.text[-2:] + "\u2603"]))
        subject.expect_text(baseline, joined.token_ids, joined.text, baseline.text, "with a stop that never completes")

    subject.on_a_steady_prompt(test)


@check("A character that spans tokens is streamed whole.")
def stream_keeps_characters(subject: Subject) -> None:
    for character in _RARE_CHARACTERS:
        request = subject.prompt(character * 8)
        fields: dict[str, Any] = {"logprobs": bool(subject.with_candidates)}
        if subject.tokenizer is not None:
            bias = dict.fromkeys(subject.tokenizer.tokenize(character), 100.0)
            if subject.accepts(logit_bias=bias, temperature=2.0):
                fields |= {"logit_bias": bias, "temperature": 2.0, **subject.seeded(1)}
        joined = _Joined(subject.chunks(request, **fields))
        if subject.tokenizer is not None and joined.token_ids:
            whole = subject.tokenizer.detokenize(joined.token_ids)
            apart = "".join(subject.tokenizer.detokenize([token_id]) for token_id in joined.token_ids)
        else:
            pieces = [bytes_of(entry) for entry in joined.entries]
            whole, apart = b"".join(pieces).decode(errors="replace"), b"\0".join(pieces).decode(errors="replace")
        if spanning := sorted(each for each in set(whole) - set(apart) if not each.isascii()):
            for each in spanning:
                expect(joined.text.count(each) == whole.count(each), f"{each!r} was streamed as {joined.text!r}")
            return
    raise Unobservable("no answer was seen to hold a character that spans tokens")


@check("A stream of several choices ends each once, and keeps them apart.", "n")
def stream_choices(subject: Subject) -> None:
    chunks = subject.chunks(subject.prompts[0], n=3, temperature=1.5, max_tokens=8, **subject.seeded(2))
    indexes = sorted({choice.index for chunk in chunks for choice in chunk.choices})
    expect(indexes == [0, 1, 2], f"n=3 streamed the choices {indexes}")
    choices = [_Joined(chunks, index) for index in indexes]
    expect(len({choice.text for choice in choices}) > 1, "every choice streamed the same text")
    for choice in choices:
        count = len(choice.token_ids)
        expect(count in (0, 8) or (count < 8 and choice.finish_reason == "stop"), f"a choice had {count} of 8 tokens")


@check("infer_async gives what infer gives, streamed or not, on one event loop after another.")
def async_calls(subject: Subject) -> None:
    def test(request: InferRequest, baseline: ChatCompletionResponse) -> None:
        whole, streamed = subject.config(), subject.config(stream=True)

        async def read_stream() -> list[ChatCompletionStreamResponse]:
            return [chunk async for chunk in await subject.engine.infer_async(request, streamed)]

        subject.expect_same(baseline, asyncio.run(subject.engine.infer_async(request, whole)), "from infer_async")
        joined = _Joined(asyncio.run(read_stream()))
        subject.expect_text(baseline, joined.token_ids, joined.text, baseline.text, "streamed by infer_async")

    subject.on_a_steady_prompt(test)
