"""Running a request's own logits processors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from framework.contract.errors import engine_error
from framework.pipeline.output.generation import Generation


def process_logits(generation: Generation, tokens: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
    """If a processor raises or returns something else than scores, its request alone fails."""
    request = generation.request
    scores = logits.clone()
    try:
        for processor in request.config.logits_processors:
            result = _call(processor, list(tokens), len(request.prompt_token_ids), scores)
            scores = torch.as_tensor(scores if result is None else result).detach().to(logits).reshape(logits.shape)
    except BaseException as error:  # no signal reaches this thread, so even a KeyboardInterrupt is the processor's
        generation.fail(engine_error("a logits processor failed", error))
        return torch.full_like(logits, torch.nan)
    return scores.contiguous()


def _call(processor: Callable[..., Any], tokens: list[int], prompt_length: int, scores: torch.Tensor) -> Any:
    if any(kind.__module__.startswith("transformers.") for kind in type(processor).__mro__):
        return processor(torch.tensor([tokens], device=scores.device), scores[None])
    parameters = inspect.signature(processor).parameters.values()
    if sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) == 3:
        return processor(tokens[:prompt_length], tokens[prompt_length:], scores)
    return processor(tokens[prompt_length:], scores)
