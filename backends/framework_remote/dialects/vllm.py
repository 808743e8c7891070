"""vLLM's completions route, with ids in and out."""

import contextlib
import functools
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from framework import EngineError, LoadError, UnsupportedError
from framework.backend import Token, unknown_name
from framework_remote import capabilities
from framework_remote.constraints import Constraint
from framework_remote.dialect import LOWEST_LOGPROB, Call, Dialect, Piece, scored_token
from framework_remote.dialects.openai_replies import only_choice, read_envelope
from framework_remote.endpoint import Endpoint
from framework_remote.failures import missing_logprobs
from framework_remote.servers import OWN_KIND, Server, names_match

_SAME_NAME = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choices": "choice", "grammar": "grammar"}


def sampling_fields(call: Call) -> dict[str, Any]:
    """For the server and for `SamplingParams` alike. Neutral values are sent too, or the checkpoint's would apply."""
    request, config = call.request, call.request.config
    return {
        **{name: getattr(config, name) for name in _SAME_NAME},
        "max_tokens": request.max_tokens,
        "min_tokens": call.min_tokens,
        "logit_bias": config.logit_bias or None,
        "seed": call.seed(2**63),
        "ignore_eos": config.ignore_eos,
        "stop_token_ids": sorted(request.stop_ids),
        "logprobs": config.top_logprobs if config.logprobs else None,
        "prompt_logprobs": config.prompt_logprobs if call.scores_prompt else None,
    }


def structured_outputs(constraint: Constraint | None) -> dict[str, Any]:
    return {"structured_outputs": {_CONSTRAINTS[constraint.kind]: constraint.value}} if constraint else {}


def scored_tokens(token_ids: Sequence[int], rows: Sequence[Mapping[int, float]], count: int | None) -> list[Token]:
    """A row maps ids to logprobs: the likeliest, and the token's own."""
    pairs = zip(token_ids, rows, strict=True)
    return [scored_token(token_id, row[token_id], row.items(), count or 0) for token_id, row in pairs]


async def describe(model: str, endpoint: Endpoint) -> Server:
    entries = (await endpoint.fetch(f"{endpoint.root}/v1/models"))["data"]
    named = [entry for entry in entries if entry["id"] == model]
    alike = [entry for entry in entries if any(names_match(model, entry.get(name) or "") for name in ("id", "root"))]
    if not (matches := named or alike):
        raise LoadError(f"{endpoint.url} has an {unknown_name('model', model, [entry['id'] for entry in entries])}")
    entry = matches[0]
    base = next((each for each in entries if each["id"] == entry.get("parent")), entry)  # an adapter names its base
    version = await endpoint.fetch_if_served(f"{endpoint.root}/version") or {}
    return Server(
        kind=OWN_KIND if entry.get("owned_by") == OWN_KIND else "vllm",
        model=entry["id"],
        checkpoint=base.get("root"),
        context=base.get("max_model_len") or 0,
        answers_in_ids=base.get("answers_in_ids", True),
        version=version.get("version", "unknown"),
    )


async def require_raw_logprobs(endpoint: Endpoint, model: str) -> None:
    if not await endpoint.fact("raw logprobs", functools.partial(_gives_raw_logprobs, model)):
        raise UnsupportedError(f"{endpoint.url} does not give raw logprobs; start it without --logprobs-mode")


async def _gives_raw_logprobs(model: str, endpoint: Endpoint) -> bool:
    """A server flag can turn them into processed ones or logits, and no route tells. One token does."""
    sampling = {"max_tokens": 1, "temperature": 1, "top_k": 1, "logprobs": 2, "return_tokens_as_token_ids": True}
    reply = await endpoint.fetch(f"{endpoint.root}/v1/completions", {"model": model, "prompt": [0], **sampling})
    if not (logprobs := only_choice(reply).get("logprobs")):
        raise missing_logprobs()
    values = logprobs["top_logprobs"][0].values()
    return all(LOWEST_LOGPROB < value <= 0 for value in values) and sum(map(math.exp, values)) < 1.01


class VLLMDialect(Dialect):
    capabilities = capabilities.VLLM

    def body(self, call: Call) -> dict[str, Any]:
        return {
            "model": call.adapter or self.server.model,
            "prompt": call.request.prompt_token_ids,
            **sampling_fields(call),
            **structured_outputs(call.constraint),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": call.stream,
            **({"stream_options": {"include_usage": True}} if call.stream else {}),
        }

    async def pieces(self, endpoint: Endpoint, call: Call) -> AsyncGenerator[Piece]:
        if call.request.config.logprobs and self.server.kind == "vllm":
            await require_raw_logprobs(endpoint, self.server.model)
        url = f"{endpoint.root}/v1/completions"
        async with contextlib.aclosing(endpoint.replies(url, self.full_body(call), stream=call.stream)) as replies:
            async for reply in replies:
                yield _read(reply, call)

    async def shares_tokenizer(self, endpoint: Endpoint, sample: str, token_ids: list[int]) -> bool:
        body = {"model": self.server.model, "tokens": token_ids}
        reply = await endpoint.fetch_if_served(f"{endpoint.root}/detokenize", body)
        return reply is None or self.reads_alike(reply["prompt"], token_ids)

    async def flush_cache(self, endpoint: Endpoint) -> None:
        reply = await endpoint.fetch_if_served(f"{endpoint.root}/reset_prefix_cache", {})
        if reply is None:
            raise UnsupportedError("a vLLM server flushes its cache only if started with VLLM_SERVER_DEV_MODE=1")
        if not reply["success"]:
            raise EngineError(f"{endpoint.url} cannot flush its cache while requests are running")


def _read(reply: Mapping[str, Any], call: Call) -> Piece:
    piece, choice, config = read_envelope(reply), only_choice(reply), call.request.config
    if choice.get("text") and choice.get("token_ids") is None:
        raise UnsupportedError("the server tells no token ids, so it is too old, or not vLLM; try the openai backend")
    if echoed := choice.get("prompt_token_ids"):
        piece.prompt_tokens = len(echoed)
    token_ids = choice.get("token_ids") or []
    if config.logprobs and token_ids:
        if not choice.get("logprobs"):
            raise missing_logprobs()
        rows = [
            {int(name.removeprefix("token_id:")): logprob for name, logprob in row.items()}
            for row in choice["logprobs"]["top_logprobs"]
        ]
        piece.tokens = scored_tokens(token_ids, rows, config.top_logprobs)
    else:
        piece.tokens = [Token(token_id) for token_id in token_ids]
    if call.scores_prompt and (scored := choice.get("prompt_logprobs")):
        rows = [{int(key): entry["logprob"] for key, entry in row.items()} for row in scored[call.first_scored :]]
        prompt = call.request.prompt_token_ids[call.first_scored :]
        piece.scored_prompt = scored_tokens(prompt, rows, config.prompt_logprobs)
    return piece
