"""What vLLM's server and its `SamplingParams` have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.backend import Token
from framework_remote.relay.constraints import Constraint
from framework_remote.relay.types import ChildRequest, scored_token

_SAME_NAME = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choices": "choice", "grammar": "grammar"}


def vllm_sampling_params(child: ChildRequest) -> dict[str, Any]:
    """Neutral values are sent too, or the checkpoint's would apply."""
    request, config = child.request, child.request.config
    return {
        **{name: getattr(config, name) for name in _SAME_NAME},
        "max_tokens": request.max_tokens,
        "min_tokens": child.min_tokens,
        "logit_bias": config.logit_bias or None,
        "seed": child.seed(2**63),
        "ignore_eos": config.ignore_eos,
        "stop_token_ids": sorted(request.stop_ids),
        "logprobs": config.top_logprobs if config.logprobs else None,
        "prompt_logprobs": config.prompt_logprobs if child.scores_prompt else None,
    }


def vllm_structured_outputs(constraint: Constraint | None) -> dict[str, Any]:
    return {"structured_outputs": {_CONSTRAINTS[constraint.kind]: constraint.value}} if constraint else {}


def vllm_tokens(
    token_ids: Sequence[int], rows: Sequence[Mapping[int, Mapping[str, Any]]], count: int | None
) -> list[Token]:
    """A row maps ids, the likeliest and the token's own, each to a `logprob` and perhaps a `rank`."""
    tokens = []
    for token_id, row in zip(token_ids, rows, strict=True):
        top = ((key, entry["logprob"]) for key, entry in row.items())
        token, rank = scored_token(token_id, row[token_id]["logprob"], top, count or 0), row[token_id].get("rank")
        tokens.append(token if rank is None else token._replace(rank=int(rank)))
    return tokens
