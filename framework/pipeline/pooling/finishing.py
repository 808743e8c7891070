"""How a backend ends a pooling request, and how the engine reads the result."""

from typing import Any

from framework.contract.errors import EngineError, InferError
from framework.contract.pooling import Pooled
from framework.contract.responses import ChatCompletionResponse
from framework.pipeline.output.generation import Generation


def finish_pooling(generation: Generation, rows: Any) -> None:
    """`rows` are the final states or the head's logits, for each position from the request's `pooling.first` on."""
    import numpy as np

    from framework.pipeline.pooling.reduction import reduce_rows

    assert generation.request.pooling is not None
    if np.isfinite(rows).all():
        generation.extra["pooled"] = reduce_rows(generation.request.pooling, rows)
        generation.finish(0, "length")
    else:
        generation.fail(EngineError("the model's outputs were NaN or infinite"))


def as_pooled(outcome: ChatCompletionResponse | InferError) -> Pooled | InferError:
    if isinstance(outcome, InferError):
        return outcome
    usage = outcome.usage
    return Pooled((outcome.model_extra or {})["pooled"], usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)
