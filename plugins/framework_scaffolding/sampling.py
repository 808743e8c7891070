"""Running a Generate task."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from framework import (
    ChatCompletionResponse,
    ChatMessage,
    InferEngine,
    InferHandle,
    InferRequest,
    InvalidRequestError,
)
from framework.backend import TokenLogprob
from framework_scaffolding.record import Step
from framework_scaffolding.tasks import Generate, Output


async def generate(engine: InferEngine, task: Generate, step: Step) -> None:
    if task.until is None:
        return _take(await engine.infer_async(task.request, task.config), step)
    handle = engine.submit(task.request, task.config)
    try:
        cut = await _watch(handle, task.until)
    finally:
        handle.cancel()
    if cut is None:
        return _take(handle.result(), step)
    # The engine may have written a few tokens more by now. They are not counted, since their number is chance.
    text, tokens = cut
    prompt = await asyncio.to_thread(_prompt_ids, engine, task.request)
    ids = [token.token_id for token in tokens]
    step.prompt_tokens, step.completion_tokens = len(prompt or ()), len(tokens)
    step.result = Output.model_validate(
        {
            "message": ChatMessage(content=text),
            "token_ids": None if None in ids else ids,
            "logprobs": {"content": tokens},
            "finish_reason": "length",
            "prompt_token_ids": prompt,
            "cancelled": True,
        }
    )


async def _watch(
    handle: InferHandle, until: Callable[[Sequence[TokenLogprob]], object]
) -> tuple[str, list[TokenLogprob]] | None:
    """The text and tokens up to where `until` first holds, however far the engine has got. None if it never does."""
    text = ""
    tokens: list[TokenLogprob] = []
    async for chunk in handle:
        text += chunk.text
        for token in chunk.choices[0].logprobs.content if chunk.choices[0].logprobs else ():
            tokens.append(token)
            if until(tokens):
                return text, tokens
    return None


def _prompt_ids(engine: InferEngine, request: Any) -> list[int] | None:
    if engine.model_text is None:
        return None
    if not isinstance(request, str):
        return engine.tokenize(request)
    try:
        return engine.tokenize([{"role": "user", "content": request}])
    except InvalidRequestError:  # it has no chat template
        return engine.tokenize(InferRequest(prompt=request))


def _take(response: ChatCompletionResponse, step: Step) -> None:
    usage = response.usage
    step.result = Output(**dict(response.choices[0]), prompt_token_ids=response.prompt_token_ids)
    step.prompt_tokens, step.completion_tokens = usage.prompt_tokens, usage.completion_tokens
    step.cached_tokens, step.inexact = usage.prompt_tokens_details.cached_tokens, response.inexact
    step.weight_version = response.weight_version
