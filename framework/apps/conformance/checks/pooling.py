"""Embeddings, classifiers and rerankers. The reference is each input when it is run alone."""

import asyncio
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.outcomes import Broken, Unobservable, expect
from framework.apps.conformance.subject import Subject
from framework.apps.reporting.rounding import tolerance_for
from framework.contract.errors import InferError, InvalidRequestError
from framework.contract.pooling import PoolingTask

_TEXTS = ("Rain fell.", "The lighthouse keeper wrote in the log.", "Tea", "Flour, water and salt make bread.")
_QUERY = "What is bread?"


@check("An input's embedding or logits are the same alone, in a batch and asynchronously, and come in order.")
def pooling_batches(subject: Subject) -> None:
    task = _task(subject)
    alone = [subject.engine.pool(task, [text])[0].values for text in _TEXTS]
    expect(alone[0].tolist() != alone[1].tolist(), "two different texts gave the same values")
    batches = {
        "in a batch": subject.engine.pool(task, _TEXTS),
        "asynchronously": asyncio.run(subject.engine.pool_async(task, _TEXTS)),
    }
    for how, results in batches.items():
        expect(len(results) == len(alone), f"{len(alone)} inputs got {len(results)} results {how}")
        for index, (result, values) in enumerate(zip(results, alone, strict=True)):
            expect(_are_near(subject, result.values, values), f"input {index} gave other values {how} than alone")


@check("An overlong input is refused alone, and is cut only with truncate.")
def pooling_limits(subject: Subject) -> None:
    task, context = _task(subject), subject.engine.info.max_model_len
    if not context:
        raise Unobservable("the engine does not say how long its context is")
    overlong = "one two " * context
    fitting, refused = subject.engine.pool(task, [_TEXTS[0], overlong], return_exceptions=True)
    expect(isinstance(refused, InvalidRequestError), f"{2 * context} words were taken in a context of {context}")
    expect(not isinstance(fitting, InferError), f"the input beside it failed: {fitting}")
    (cut,) = subject.engine.pool(task, [overlong], truncate=True)
    expect(cut.prompt_tokens == context, f"it was cut to {cut.prompt_tokens} tokens, for a context of {context}")


@check("dimensions keeps an embedding's first numbers, and normalize gives it length 1.")
def embedding_options(subject: Subject) -> None:
    if _task(subject) != "embed":
        raise Unobservable("the model does not embed")
    (whole,) = subject.engine.embed(_TEXTS[:1])
    start = whole[: (len(whole) + 1) // 2]
    try:
        (found,) = subject.engine.embed(_TEXTS[:1], dimensions=len(start), normalize=True)
    except InvalidRequestError as error:  # a server may take it only for a model that was trained for it
        raise Unobservable(str(error)) from None
    expected = start / (start @ start) ** 0.5
    expect(found.shape == expected.shape, f"dimensions={len(start)} gave {len(found)} numbers")
    expect(abs(found - expected).max() < 0.01, "it is not the whole embedding's start, scaled to length 1")


@check("rerank gives the top_n best documents first, each with its index and the score that it gets alone.")
def reranking(subject: Subject) -> None:
    if not _takes(subject, "rerank", (_QUERY, _TEXTS[0])):
        raise Unobservable("the model does not rerank")
    alone = [subject.engine.pool("rerank", [(_QUERY, text)])[0].values for text in _TEXTS]
    ranked = subject.engine.rerank(_QUERY, _TEXTS, top_n=3)
    expect(len({each.index for each in ranked}) == len(ranked) == 3, f"top_n=3 gave {len(ranked)} documents")
    best = sorted(alone, key=lambda values: -values[0])
    for each, values in zip(ranked, best, strict=False):
        if not (_are_near(subject, values, each.score) and _are_near(subject, alone[each.index], each.score)):
            raise Broken(
                f"document {each.index} got {each.score:.6g}, which is not its score alone, or is out of order"
            )


def _task(subject: Subject) -> PoolingTask:
    tasks: tuple[PoolingTask, ...] = ("embed", "classify")
    for task in tasks:
        if _takes(subject, task, _TEXTS[0]):
            return task
    raise Unobservable("the model neither embeds nor classifies")


def _takes(subject: Subject, task: PoolingTask, value: Any) -> bool:
    """An engine that says what it does is taken at its word, so that its failures show."""
    info = subject.engine.info
    if info.task is not None:
        return info.task == "classify" and len(info.labels or ()) <= 2 if task == "rerank" else info.task.endswith(task)
    try:
        subject.engine.pool(task, [value])
    except InferError:
        return False
    return True


def _are_near(subject: Subject, values: Any, other: Any) -> bool:
    slack = 0.0 if subject.repeats_exactly else tolerance_for(None, subject.engine) * abs(values).max()
    return getattr(other, "shape", values.shape) == values.shape and bool(abs(values - other).max() <= slack)
