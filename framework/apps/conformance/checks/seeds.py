"""Seeds, and the independence of samples."""

from collections.abc import Sequence
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject
from framework.contract.responses import ChatCompletionResponse

# Hot enough that two independent samples all but never match.
_HOT: dict[str, Any] = {"temperature": 1.5, "max_tokens": 8}


@check("The same seed gives the same sample.", "seed")
def seed_repeats(subject: Subject) -> None:
    # Seed 0 is among them because `if seed:` drops it.
    for seed in (0, 7):
        first, second = [[subject.ask(request, seed=seed, **_HOT) for request in subject.prompts] for _ in range(2)]
        _expect_repeats(subject, first, second, f"with seed={seed}")


@check("Different seeds give different samples.", "seed")
def seed_matters(subject: Subject) -> None:
    texts = [subject.ask(subject.prompts[0], seed=seed, **_HOT).text for seed in range(1, 7)]
    _expect_variety(texts, "6 seeds")


@check("Requests with no seed get independent samples.")
def unseeded_samples(subject: Subject) -> None:
    _expect_variety([subject.ask(subject.prompts[0], **_HOT).text for _ in range(6)], "6 requests with no seed")


@check("Repeats of a prompt under one seeded config get their own samples.", "seed")
def repeated_prompts(subject: Subject) -> None:
    responses = subject.ask_all([subject.prompts[0]] * 6, seed=3, **_HOT)
    _expect_variety([response.text for response in responses], "6 repeats in one list")


@check("The config in a response, with the seed that was drawn, repeats it.", "seed")
def reported_seed(subject: Subject) -> None:
    originals = [subject.ask(request, **_HOT) for request in subject.prompts]
    if not all(response.config and response.config.seed is not None for response in originals):
        raise Unobservable("the engine reports no seed")
    if not subject.seeded(1):
        raise Unobservable("the engine takes no seed")
    pairs = zip(subject.prompts, originals, strict=True)
    repeats = [subject.infer([request], response.config)[0] for request, response in pairs]
    _expect_repeats(subject, originals, repeats, "with response.config")


@check("n gives that many independent choices, and the usage counts them all.", "n")
def n_choices(subject: Subject) -> None:
    response = subject.ask(subject.prompts[0], n=6, **subject.seeded(5), **_HOT)
    indexes = [choice.index for choice in response.choices]
    expect(indexes == list(range(6)), f"n=6 gave the choices {indexes}")
    expect(all(choice.finish_reason for choice in response.choices), "a choice had no finish reason")
    _expect_variety([choice.message.content for choice in response.choices], "6 choices")
    if response.usage and (written := sum(len(choice.token_ids or ()) for choice in response.choices)):
        counted = response.usage.completion_tokens
        expect(counted == written, f"completion_tokens was {counted} for {written} ids")


def _expect_variety(texts: Sequence[str], what: str) -> None:
    expect(len(set(texts)) > len(texts) // 2, f"{what} gave {len(set(texts))} distinct answers")


def _expect_repeats(
    subject: Subject, first: Sequence[ChatCompletionResponse], second: Sequence[ChatCompletionResponse], when: str
) -> None:
    same = sum(one.text == other.text for one, other in zip(first, second, strict=True))
    # A cached prompt rounds differently on most engines, which changes samples: the coarser the dtype, the more.
    needed = len(first) if subject.repeats_exactly else len(first) // 2 if subject.tolerance < 0.1 else 1
    expect(same >= needed, f"{when}, {same} of {len(first)} answers repeated")
