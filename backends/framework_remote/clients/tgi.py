"""Text Generation Inference's /generate and /generate_stream: text in, ids out."""

import contextlib
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from framework import EngineError, UnsupportedError
from framework.backend import FinishReason, ModelText, PreparedRequest, Token
from framework_remote import capabilities
from framework_remote.clients.base import ServerClient
from framework_remote.endpoint import Endpoint
from framework_remote.failures import missing_logprobs
from framework_remote.relay.constraints import as_regex, constraint_of
from framework_remote.relay.thinking import has_thinking_phase
from framework_remote.relay.types import ChildRequest, OutputDelta, finish_reason, scored_token
from framework_remote.server_info import ServerInfo

_FINISHES: Mapping[str, FinishReason] = {"length": "length", "eos_token": "stop", "stop_sequence": "stop"}
_IMAGE_LINK = re.compile(r"!\[\]\(")
_CHUNK = 1024  # tokens, after which the server starts again from the text so far
_LARGEST_TOP_P = 1 - 2**-24  # it refuses 1, and reads numbers as float32


async def describe(model: str, endpoint: Endpoint) -> ServerInfo:
    info = await endpoint.fetch_if_served(f"{endpoint.root}/info") or {}
    return ServerInfo(
        kind="tgi",
        model=info.get("model_id", model),
        states_model="model_id" in info,
        checkpoint=info.get("model_id"),
        context=info.get("max_total_tokens", 0),
        max_prompt_tokens=info.get("max_input_tokens") or info.get("max_input_length", 0),
        takes_images=info.get("model_pipeline_tag") == "image-text-to-text",
        version=info.get("version", "unknown"),
        revision=info.get("model_sha"),
    )


class TGIClient(ServerClient):
    capabilities = capabilities.TGI

    def __init__(self, server: ServerInfo, text: ModelText) -> None:
        super().__init__(server, text)
        self._tokenizer = text.tokenizer

    def check(self, request: PreparedRequest) -> None:
        super().check(request)
        if has_thinking_phase(request):
            raise UnsupportedError(
                "a TGI server takes only text, so it cannot apply a constraint after thinking; "
                "turn the thinking off, or set split_reasoning=False"
            )
        if (constraint := constraint_of(request)) is not None and constraint.kind == "json_schema":
            _with_properties(constraint.value)
        inputs = self._inputs(request)
        if self.server.takes_images and _IMAGE_LINK.search(inputs):
            raise UnsupportedError("the server would take ![](...) in the prompt for an image, and download it")

    def body(self, child: ChildRequest) -> dict[str, Any]:
        config = child.request.config
        parameters: dict[str, Any] = {
            "max_new_tokens": child.request.max_tokens,
            "do_sample": bool(config.temperature),
            "details": True,
            "decoder_input_details": child.scores_prompt,
            "return_full_text": False,
        }
        # Neutral values are refused, and naming any cut turns sampling on.
        optional: dict[str, Any] = {"frequency_penalty": config.frequency_penalty, "top_n_tokens": config.top_logprobs}
        optional["repetition_penalty"] = config.repetition_penalty != 1 and config.repetition_penalty
        if config.temperature:
            parameters["seed"] = child.seed(2**64)
            top_p = config.top_p != 1 and min(config.top_p or 1, _LARGEST_TOP_P)
            optional |= {"temperature": config.temperature, "top_k": config.top_k, "top_p": top_p}
        if (constraint := child.constraint) is not None and constraint.kind == "json_schema":
            parameters["grammar"] = {"type": "json", "value": _with_properties(constraint.value)}
        elif constraint is not None:
            parameters["grammar"] = {"type": "regex", "value": as_regex(constraint)}
        parameters |= {name: value for name, value in optional.items() if value}
        return {"inputs": self._inputs(child.request), "parameters": parameters}

    async def generate(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        url = f"{endpoint.root}/generate{'_stream' if child.stream else ''}"
        count = 0
        async with contextlib.aclosing(endpoint.replies(url, self.full_body(child), stream=child.stream)) as replies:
            async for reply in replies:
                delta = read_reply(reply, child)
                if min(count := count + len(delta.tokens), child.request.max_tokens) > _CHUNK:
                    why = f"every {_CHUNK} tokens the server tokenises the text again, and resets its seed and grammar"
                    delta.inexact = {"max_tokens": why}
                yield delta

    async def shares_tokenizer(self, endpoint: Endpoint, sample: str, token_ids: list[int]) -> bool:
        reply = await endpoint.fetch_if_served(f"{endpoint.root}/tokenize", {"inputs": sample})
        return reply is None or [token["id"] for token in reply] == self._as_the_server_reads(sample)

    def _as_the_server_reads(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=True, verbose=False))

    def _inputs(self, request: PreparedRequest) -> str:
        """A text that gives exactly the prompt's ids. The server adds a BOS even where a template has written one."""
        token_ids = request.prompt_token_ids
        text = request.prompt_text or self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        bare = text.removeprefix(self._tokenizer.bos_token or "")
        for candidate in dict.fromkeys((bare, text, bare.removeprefix(" "))):
            if candidate and self._as_the_server_reads(candidate) == token_ids:
                return str(candidate)
        raise UnsupportedError("a TGI server takes only text, and no text gives exactly this prompt's ids")


def _with_properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """The server needs `properties` at the top, where pydantic puts a `$ref` for a recursive class."""
    table, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    if table in ("$defs", "definitions") and name in schema.get(table, ()):
        schema = {**schema[table][name], table: schema[table]}
    if "properties" not in schema:
        raise UnsupportedError("a TGI server takes only a schema of an object with properties; put yours inside one")
    return schema


def read_reply(reply: Mapping[str, Any], child: ChildRequest) -> OutputDelta:
    config, details = child.request.config, reply.get("details") or {}
    if "token" in reply:
        entries, tops = [reply["token"]], [reply.get("top_tokens")]
    else:
        entries = details["tokens"]
        tops = details.get("top_tokens") or [()] * len(entries)
    tokens = _scored(entries, tops, config.top_logprobs or 0) if config.logprobs else [Token(e["id"]) for e in entries]
    delta = OutputDelta(
        tokens=tokens,
        finish=finish_reason(details.get("finish_reason"), _FINISHES),
        prompt_tokens=details.get("input_length"),
        completion_tokens=details.get("generated_tokens"),
    )
    if child.scores_prompt:
        if not (prefill := details.get("prefill")):
            raise missing_logprobs("prompt's logprobs", "; start it with --enable-prefill-logprobs")
        if [entry["id"] for entry in prefill] != child.request.prompt_token_ids:
            raise EngineError(
                "the server read other tokens than the prompt has: it truncates, or has another tokenizer"
            )
        scored = prefill[child.first_scored :]
        delta.scored_prompt = _scored(scored, [()] * len(scored), 0)
    return delta


def _scored(entries: Sequence[Any], tops: Sequence[Any], count: int) -> list[Token]:
    return [
        scored_token(entry["id"], entry["logprob"], ((each["id"], each["logprob"]) for each in top or ()), count)
        for entry, top in zip(entries, tops, strict=True)
    ]
