"""vLLM's completions route, with ids in and out."""

import contextlib
import functools
import math
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from framework import EngineError, LoadError, UnsupportedError
from framework.backend import Token, unknown_name
from framework_remote import capabilities
from framework_remote.clients.base import ServerClient
from framework_remote.clients.openai_replies import only_choice, read_envelope
from framework_remote.endpoint import Endpoint
from framework_remote.failures import missing_logprobs
from framework_remote.model_names import pick_model
from framework_remote.relay.types import LOWEST_LOGPROB, ChildRequest, OutputDelta
from framework_remote.relay.vllm_params import vllm_sampling_params, vllm_structured_outputs, vllm_tokens
from framework_remote.server_info import OWN_KIND, ServerInfo


async def describe(model: str, endpoint: Endpoint) -> ServerInfo:
    entries = (await endpoint.fetch(f"{endpoint.root}/v1/models"))["data"]
    sources = {entry["id"]: entry.get("root") or entry["id"] for entry in entries}
    if (name := pick_model(model, sources.items())) is None:
        raise LoadError(f"{endpoint.url} has an {unknown_name('model', model, sources)}")
    entry = next(each for each in entries if each["id"] == name)
    base = next((each for each in entries if each["id"] == entry.get("parent")), entry)  # an adapter names its base
    version = await endpoint.fetch_if_served(f"{endpoint.root}/version") or {}
    return ServerInfo(
        kind=OWN_KIND if entry.get("owned_by") == OWN_KIND else "vllm",
        model=name,
        states_model=True,
        aliases=frozenset(other for other, source in sources.items() if source == sources[name]),
        adapter_path=None if base is entry else sources[name],
        checkpoint=base.get("root"),
        context=base.get("max_model_len") or 0,
        answers_in_ids=base.get("answers_in_ids", True),
        pooling=base.get("pooling") or {},
        version=version.get("version", "unknown"),
    )


async def require_raw_logprobs(endpoint: Endpoint, model: str) -> None:
    if not await endpoint.cached("raw logprobs", functools.partial(_gives_raw_logprobs, model)):
        raise UnsupportedError(f"{endpoint.url} does not give raw logprobs; start it without --logprobs-mode")


async def _gives_raw_logprobs(model: str, endpoint: Endpoint) -> bool:
    """A server flag can turn them into processed ones or logits, and no route tells. One token does."""
    sampling = {"max_tokens": 1, "temperature": 1, "top_k": 1, "logprobs": 2, "return_tokens_as_token_ids": True}
    reply = await endpoint.fetch(f"{endpoint.root}/v1/completions", {"model": model, "prompt": [0], **sampling})
    if not (logprobs := only_choice(reply).get("logprobs")):
        raise missing_logprobs()
    values = logprobs["top_logprobs"][0].values()
    return all(LOWEST_LOGPROB < value <= 0 for value in values) and sum(map(math.exp, values)) < 1.01


class VLLMClient(ServerClient):
    capabilities = capabilities.VLLM
    isolates_cache = True

    def body(self, child: ChildRequest) -> dict[str, Any]:
        return {
            "model": child.adapter or self.server.model,
            "prompt": child.request.prompt_token_ids,
            **vllm_sampling_params(child),
            **vllm_structured_outputs(child.constraint),
            **({"cache_salt": child.cache_salt} if child.cache_salt else {}),
            **({"return_weight_versions": True} if self.server.kind == "vllm" else {}),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": child.stream,
            **({"stream_options": {"include_usage": True}} if child.stream else {}),
        }

    async def generate(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        if child.request.config.logprobs and self.server.kind == "vllm":
            await require_raw_logprobs(endpoint, self.server.model)
        url = f"{endpoint.root}/v1/completions"
        async with contextlib.aclosing(endpoint.replies(url, self.full_body(child), stream=child.stream)) as replies:
            async for reply in replies:
                yield _read(reply, child)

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


def _read(reply: Mapping[str, Any], child: ChildRequest) -> OutputDelta:
    delta, choice, config = read_envelope(reply), only_choice(reply), child.request.config
    if choice.get("text") and choice.get("token_ids") is None:
        raise UnsupportedError("the server tells no token ids, so it is too old, or not vLLM; try the openai backend")
    if echoed := choice.get("prompt_token_ids"):
        delta.prompt_tokens = len(echoed)
    spans = choice.get("weight_versions") or ()
    if all(isinstance(each, int) for each in spans):  # this project's server has one for each token
        delta.token_versions = spans
    elif versions := {span["version"] for span in spans}:
        if len(versions) > 1:
            raise EngineError("the server's weights changed while it answered")
        delta.extra = {**delta.extra, "weight_version": versions.pop()}
    token_ids = choice.get("token_ids") or []
    if config.logprobs and token_ids:
        if not choice.get("logprobs"):
            raise missing_logprobs()
        rows = [
            {int(name.removeprefix("token_id:")): {"logprob": logprob} for name, logprob in row.items()}
            for row in choice["logprobs"]["top_logprobs"]
        ]
        delta.tokens = vllm_tokens(token_ids, rows, config.top_logprobs)
    else:
        delta.tokens = [Token(token_id) for token_id in token_ids]
    if config.return_sampling_mask and token_ids:
        masks = zip(delta.tokens, choice["sampling_mask"], strict=True)
        delta.tokens = [token._replace(sampling_mask=mask) for token, mask in masks]
    if child.scores_prompt and (scored := choice.get("prompt_logprobs")):
        rows = [{int(key): entry for key, entry in row.items()} for row in scored[child.first_scored :]]
        prompt = child.request.prompt_token_ids[child.first_scored :]
        delta.scored_prompt = vllm_tokens(prompt, rows, config.prompt_logprobs)
    return delta
