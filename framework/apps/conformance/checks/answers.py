"""One request, one answer: its shape, its length, and the prompt that it came from."""

from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.outcomes import Broken, Unobservable, expect
from framework.apps.conformance.subject import Subject, chat, from_ids
from framework.apps.reporting.traces import steps_of
from framework.contract.errors import InferError, InvalidRequestError, UnsupportedError
from framework.contract.requests import InferRequest
from framework.contract.responses import ChatCompletionResponse

_LONGEST_CONTEXT_TRIED = 300_000
_SAMPLE_VALUES: dict[str, dict[str, Any]] = {
    "min_tokens": {"min_tokens": 1},
    "temperature": {"temperature": 0.7},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.5},
    "min_p": {"min_p": 0.1},
    "repetition_penalty": {"repetition_penalty": 1.2},
    "presence_penalty": {"presence_penalty": 0.5},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "logit_bias": {"logit_bias": {65: 1.0}},
    "seed": {"seed": 1},
    "n": {"n": 2},
    "ignore_eos": {"ignore_eos": True},
    "logprobs": {"logprobs": True},
    "top_logprobs": {"top_logprobs": 2},
}


@check("A request gets one choice, with text, a finish reason and token counts that add up.")
def answer(subject: Subject) -> None:
    try:
        responses = [subject.ask(request, max_tokens=8) for request in subject.prompts]
    except UnsupportedError as error:
        raise Broken(f"the engine takes neither a prompt nor a chat: {error}") from None
    for response in responses:
        expect(isinstance(response, ChatCompletionResponse), f"infer returned a {type(response).__name__}")
        expect(len(response.choices) == 1, f"there were {len(response.choices)} choices")
        choice, usage = response.choices[0], response.usage
        expect(choice.finish_reason is not None, "the choice had no finish reason")
        if usage is None:
            continue
        expect(usage.total_tokens == usage.prompt_tokens + usage.completion_tokens, f"the usage was {usage}")
        for name, ids in (("completion_tokens", choice.token_ids), ("prompt_tokens", response.prompt_token_ids)):
            count = getattr(usage, name)
            expect(not ids or count == len(ids), f"{name} was {count} for {len(ids or ())} ids")
    expect(any(response.text for response in responses), "every answer was empty")


@check("An answer has at most max_tokens tokens, and ends with 'length' only if it has that many.")
def max_tokens(subject: Subject) -> None:
    reasons = set()
    for limit in (1, 5, 20):  # the last is above vLLM's default of 16
        for response in subject.ask_all(subject.prompts[:2], max_tokens=limit):
            count, reason = token_count(response), response.choices[0].finish_reason
            expect(count <= limit, f"max_tokens={limit} gave {count} tokens")
            expect(reason != "length" or count == limit, f"max_tokens={limit} ended with 'length' after {count}")
            reasons.add(reason)
    expect("length" in reasons, "no answer ended with 'length', not even at max_tokens=1")


def token_count(response: ChatCompletionResponse) -> int:
    count = len(response.choices[0].token_ids or ()) or (response.usage and response.usage.completion_tokens)
    if not count and response.text:
        raise Unobservable("the engine reports no token counts")
    return count or 0


@check("The text is what the token ids decode to, first space included.")
def text_matches_ids(subject: Subject) -> None:
    responses = subject.ask_all(subject.prompts)
    if subject.tokenizer is None or not responses[0].choices[0].token_ids:
        raise Unobservable("the engine has no tokenizer, or reports no ids")
    for request, response in zip(subject.prompts, responses, strict=True):
        choice = response.choices[0]
        written = list(choice.token_ids or ())[: -1 if choice.finish_reason == "stop" else None]
        before = [] if request.prompt is None else response.prompt_token_ids or []
        whole, start = (
            subject.tokenizer.detokenize(ids, skip_special_tokens=True) for ids in ([*before, *written], before)
        )
        # Servers differ on how many U+FFFD stand for bytes that are not UTF-8.
        expected, text = (each.replace("\ufffd", "") for each in (whole[len(start) :], response.text))
        expect(text == expected, f"the ids decode to {expected!r}, but the text was {text!r}")


@check("Prompt ids are used as given, and get the answer that their text gets.")
def prompt_token_ids(subject: Subject) -> None:
    def test(_: InferRequest, baseline: ChatCompletionResponse) -> None:
        if not baseline.prompt_token_ids:
            raise Unobservable("the engine reports no prompt ids")
        response = subject.ask(from_ids(baseline.prompt_token_ids))
        expect(response.prompt_token_ids == baseline.prompt_token_ids, "the prompt's ids came back changed")
        subject.expect_same_path(baseline, response.choices[0].token_ids, "from ids")

    subject.on_a_steady_prompt(test)


@check("Every message of a conversation reaches the model.")
def messages(subject: Subject) -> None:
    if not subject.accepts(chat("Hello")):
        raise Unobservable("the engine takes no messages, or the model has no chat template")

    def trace(roles: list[str], changed: int | None) -> object:
        contents = ["Speak only of ships, tides and distant harbours." if at == changed else "Hi." for at in range(4)]
        turns = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
        response = subject.ask(InferRequest(turns), max_tokens=4)
        return response.prompt_token_ids or (response.usage and response.usage.prompt_tokens) or response.text

    roles = ["system", "user", "assistant", "user"]
    if not subject.accepts(InferRequest([{"role": role, "content": "Hi."} for role in roles])):
        roles = roles[1:]  # some templates refuse a system message
    unchanged = trace(roles, None)
    if isinstance(unchanged, str):
        raise Unobservable("the engine reports nothing about the prompt")
    for at, role in enumerate(roles):
        expect(trace(roles, at) != unchanged, f"changing message {at} ({role}) left the prompt as it was")


@check("The start of a long prompt bears on the answer.")
def whole_prompt(subject: Subject) -> None:
    if not subject.has_candidates:
        raise Unobservable("the engine reports no top_logprobs")
    ending = " The tide came in, and the tide went out." * 3 + " The secret word is"
    if (subject.engine.info.max_model_len or 256) < 256:
        raise Unobservable("the context is too short")
    # Equal in length, so that the positions stay the same.
    first, second = (
        steps_of(subject.first_token(subject.prompt(f"{word} is the secret word.{ending}"))) for word in ("One", "Two")
    )
    expect(not first or first != second, "two prompts that start differently got the very same logprobs")


@check("A prompt beyond the context is refused, never cut short.")
def long_prompt(subject: Subject) -> None:
    context = subject.engine.info.max_model_len
    if not context or context > _LONGEST_CONTEXT_TRIED:
        raise Unobservable(f"the engine states no context of up to {_LONGEST_CONTEXT_TRIED} tokens")
    _expect_refusal(subject, subject.prompt("a b " * context), f"{2 * context} words in a context of {context}")


@check("A bad request raises an InferError, and the next one works.")
def bad_requests(subject: Subject) -> None:
    _expect_refusal(subject, "", "an empty prompt")
    if subject.takes_ids:
        _expect_refusal(subject, from_ids([2**30]), "a prompt id beyond the vocabulary")
    try:
        subject.infer(subject.prompts[:1], subject.config(max_tokens=1), no_such_keyword=True)
    except (InferError, TypeError):
        subject.ask(subject.prompts[0], max_tokens=1)
    else:
        raise Broken("an unknown keyword argument was accepted")


def _expect_refusal(subject: Subject, request: InferRequest | str, what: str) -> None:
    config = subject.config(max_tokens=1)
    try:
        subject.infer([request], config)
    except InferError:
        subject.ask(subject.prompts[0], max_tokens=1)
    else:
        raise Broken(f"{what} got an answer")


@check("No option that the engine declares as exact is refused without a caveat.")
def capabilities(subject: Subject) -> None:
    stated = subject.engine.capabilities
    declared = stated.exact - {each.option for each in stated.caveats if each.refused}
    if not declared:
        raise Unobservable("the engine declares no option")
    sampled = {"temperature": 1.0} if subject.accepts(temperature=1.0) else {}
    for name in sorted(declared & _SAMPLE_VALUES.keys()):
        try:
            subject.ask(subject.prompts[0], max_tokens=2, **(sampled | _SAMPLE_VALUES[name]))
        except (UnsupportedError, InvalidRequestError) as error:
            raise Broken(f"{name} is declared, but: {error}") from None
