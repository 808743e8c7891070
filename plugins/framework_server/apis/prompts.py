"""Raw prompts: one or a batch, and a prompt's first token, which no logprob entry describes."""

from typing import Any

import pydantic_core

from framework import InvalidRequestError, UnsupportedError
from framework_server.failures import HttpError
from framework_server.model import ServedModel


def as_batch(name: str, value: Any, model: ServedModel) -> tuple[list[Any], bool]:
    """The prompts, each a text or a list of ids, and whether they came as a batch."""
    if not value or not isinstance(value, str | list):
        raise InvalidRequestError(f"{name} must be a text, a list of ids, or a list of either, and not empty")
    if isinstance(value, str) or not isinstance(value[0], str | list):
        return [value], False
    if len(value) > (limit := model.options.max_queue):
        raise InvalidRequestError(f"the request has {len(value)} prompts, and --max-queue is {limit}")
    return value, True


def require_shareable(settings: dict[str, Any], prompts: list[Any], model: ServedModel) -> None:
    """Each prompt gets its own copy of the settings, so they count once for each."""
    limit = model.options.max_body_bytes
    if len(prompts) > 1 and len(pydantic_core.to_json(settings)) * len(prompts) > limit:
        raise HttpError(413, f"a copy of the options for each of {len(prompts)} prompts is above {limit} bytes")


def prompt_fields(name: str, prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, list) or any(type(token_id) is not int for token_id in prompt):
        raise InvalidRequestError(f"{name} holds something that is neither a text nor a list of ids")
    return {"prompt_token_ids": prompt}


def prompt_token_at(model: ServedModel, prompt: list[int] | None, position: int) -> tuple[int, bytes]:
    """A prompt token's id and bytes."""
    if not prompt or model.vocabulary is None:
        raise UnsupportedError("the prompt's logprobs need an engine with a tokenizer")
    return prompt[position], model.vocabulary.piece(prompt[position], prompt[max(position - 4, 0) : position])
