"""SGLang's native /generate."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from framework import EngineError, InferError, InvalidRequestError, UnsupportedError
from framework.backend import FinishReason, ModelText, PreparedRequest, Token
from framework_remote import capabilities
from framework_remote.clients.base import ServerClient
from framework_remote.endpoint import Endpoint
from framework_remote.failures import error_for, missing_logprobs
from framework_remote.relay.constraints import as_regex
from framework_remote.relay.thinking import has_thinking_phase
from framework_remote.relay.types import ChildRequest, OutputDelta, finish_reason, scored_token
from framework_remote.server_info import ServerInfo

_SAME_NAME = ("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos")
_FINISHES: Mapping[str, FinishReason] = {"stop": "stop", "length": "length"}
_ABORT_SECONDS = 2
# A cumulative stream repeats the whole answer in every event, so one that nobody watches asks for fewer.
_UNWATCHED_INTERVAL = 16


async def _info(endpoint: Endpoint, name: str) -> Mapping[str, Any]:
    info = await endpoint.fetch_if_served(f"{endpoint.root}/{name}")
    return info or await endpoint.fetch_if_served(f"{endpoint.root}/get_{name}") or {}  # the older spelling


async def describe(model: str, endpoint: Endpoint) -> ServerInfo:
    about, settings = await _info(endpoint, "model_info"), await _info(endpoint, "server_info")
    # Before 1.0 a prompt must be shorter than the bound, and with its output may run 4 past it. Since, it may reach
    # the bound, and run 6 past it; the bound then leaves out any slots for draft tokens.
    bound = settings.get("max_req_input_len")
    past_bound, spare = (0, 6) if "max_req_len" in settings else (-1, 4)
    return ServerInfo(
        kind="sglang",
        model=about.get("served_model_name") or about.get("model_path") or model,
        states_model=bool(about.get("served_model_name") or about.get("model_path")),
        checkpoint=about.get("model_path"),
        context=bound + spare if bound else settings.get("context_length") or 0,
        max_prompt_tokens=bound + past_bound if bound else 0,
        takes_images=bool(about.get("has_image_understanding")),
        deterministic=bool(settings.get("enable_deterministic_inference")),
        version=settings.get("version", "unknown"),
        dtype=None if settings.get("dtype") == "auto" else settings.get("dtype"),
    )


async def _gives_tempered_logprobs(endpoint: Endpoint) -> bool:
    """No route tells. At a high enough temperature, tempered ones are all but equal."""
    sampling = {"max_new_tokens": 1, "temperature": 1e5, "top_k": -1, "top_p": 1.0, "min_p": 0.0}
    scoring = {"return_logprob": True, "logprob_start_len": -1, "top_logprobs_num": 5}
    body = {"rid": uuid.uuid4().hex, "input_ids": [0], "sampling_params": sampling, "stream": False, **scoring}
    (top,) = (await endpoint.fetch(f"{endpoint.root}/generate", body))["meta_info"]["output_top_logprobs"]
    return bool(max(entry[0] for entry in top) - min(entry[0] for entry in top) < 0.002)


class SGLangClient(ServerClient):
    isolates_cache = True

    def __init__(self, server: ServerInfo, text: ModelText) -> None:
        super().__init__(server, text)
        is_old = server.version.startswith("0.")
        seeded = capabilities.SGLANG_0_DETERMINISTIC if is_old else capabilities.SGLANG_DETERMINISTIC
        self.capabilities = seeded if server.deterministic else capabilities.SGLANG
        self._has_whole_context = text.context == server.context

    def check(self, request: PreparedRequest) -> None:
        if request.source.images and not self.server.takes_images:
            raise InvalidRequestError("the server's model takes no images")
        if request.source.images and request.config.prompt_logprobs is not None:
            raise UnsupportedError("prompt_logprobs cannot go with images, whose tokens only the server knows")
        if has_thinking_phase(request) and request.config.repetition_penalty != 1:
            raise UnsupportedError("this server's repetition_penalty would not count the thinking in the answer")
        super().check(request)

    def body(self, child: ChildRequest) -> dict[str, Any]:
        request, config = child.request, child.request.config
        images = request.source.images
        # Only the server knows how much room is left by images, and by its slots for draft tokens.
        fills_context = request.length_reason and (images or self._has_whole_context)
        sampling = {
            **{name: getattr(config, name) for name in _SAME_NAME},
            "top_k": config.top_k or -1,
            "min_p": config.min_p if config.temperature else 0.0,
            "max_new_tokens": None if fills_context else request.max_tokens,
            "min_new_tokens": child.min_tokens,
            "stop_token_ids": sorted(request.stop_ids),
            "logit_bias": config.logit_bias or None,
        }
        if (constraint := child.constraint) is not None:
            if constraint.kind == "json_schema":
                sampling["json_schema"] = json.dumps(constraint.value)
            elif constraint.kind == "grammar":
                sampling["ebnf"] = constraint.value
            else:
                sampling["regex"] = as_regex(constraint)
        if self.server.deterministic:
            sampling["sampling_seed"] = child.seed(2**31)
        if child.stream and not (request.live or has_thinking_phase(request)):
            sampling["stream_interval"] = _UNWATCHED_INTERVAL
        body = {
            "rid": uuid.uuid4().hex,
            "input_ids": request.prompt_token_ids,
            "sampling_params": sampling,
            "stream": child.stream,
            "return_logprob": config.logprobs or child.scores_prompt,
            # The first position that it reports has no logprob.
            "logprob_start_len": child.first_scored - 1 if child.scores_prompt else -1,
            "top_logprobs_num": max(config.top_logprobs or 0, (child.scores_prompt and config.prompt_logprobs) or 0),
        }
        optional = {"image_data": images, "lora_path": child.adapter, "cache_salt": child.cache_salt}
        return body | {name: value for name, value in optional.items() if value}

    async def generate(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        config = child.request.config
        is_tempered = config.logprobs and config.logprobs_mode != "raw" and config.temperature not in (0, 1)
        if is_tempered and not await endpoint.cached("tempered logprobs", _gives_tempered_logprobs):
            raise UnsupportedError(
                f"{endpoint.url} gives only raw logprobs; unset SGLANG_RETURN_ORIGINAL_LOGPROB there"
            )
        body, seen, finished = self.full_body(child), 0, False
        try:
            replies = endpoint.replies(f"{endpoint.root}/generate", body, stream=child.stream)
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    delta = _read(reply, child, seen)
                    seen, finished = seen + len(delta.tokens), delta.finish is not None
                    yield delta
        except InvalidRequestError:
            finished = True
            raise
        finally:
            if not finished:  # the server takes seconds to notice that a client has hung up
                with contextlib.suppress(InferError, TimeoutError):
                    async with asyncio.timeout(_ABORT_SECONDS):
                        await endpoint.fetch(f"{endpoint.root}/abort_request", {"rid": body["rid"]}, parse=False)

    async def shares_tokenizer(self, endpoint: Endpoint, sample: str, token_ids: list[int]) -> bool:
        body = {"model": self.server.model, "tokens": token_ids}
        reply = await endpoint.fetch_if_served(f"{endpoint.root}/detokenize", body)
        return reply is None or self.reads_alike(reply["text"], token_ids)

    async def flush_cache(self, endpoint: Endpoint) -> None:
        try:
            await endpoint.fetch(f"{endpoint.root}/flush_cache", {}, parse=False)
        except InvalidRequestError as error:  # its status for "requests are running"
            raise EngineError(str(error)) from None


def _read(reply: Mapping[str, Any], child: ChildRequest, seen: int) -> OutputDelta:
    meta, config = reply["meta_info"], child.request.config
    ending, total = meta.get("finish_reason") or {}, meta.get("completion_tokens", 0)
    if ending.get("type") == "abort":
        raise error_for(ending.get("status_code") or 409, f"the server aborted the request: {ending.get('message')!r}")

    def new(values: Sequence[Any] | None) -> Sequence[Any]:
        """A server flag decides whether an event holds the whole answer or what is new, and the counts tell which."""
        values = values or ()
        return values[seen:total] if len(values) >= total else values

    token_ids = new(reply["output_ids"])
    if len(token_ids) != total - seen:
        raise EngineError(f"the server counted {total} tokens, but sent the ids of {seen + len(token_ids)}")
    tokens = [Token(token_id) for token_id in token_ids]
    if config.logprobs:
        rows = new(meta.get("output_token_logprobs")), new(meta.get("output_top_logprobs"))
        tokens = _scored(*rows, config.top_logprobs)
        if [token.id for token in tokens] != list(token_ids):
            raise missing_logprobs()
    scored = None
    if child.scores_prompt:
        own, top = meta.get("input_token_logprobs") or (), meta.get("input_top_logprobs") or ()
        scored = _scored(own[1:], top[1:], config.prompt_logprobs)
    return OutputDelta(
        tokens=tokens,
        finish=finish_reason(ending.get("type"), _FINISHES),
        prompt_tokens=meta.get("prompt_tokens"),
        cached_tokens=meta.get("cached_tokens"),
        scored_prompt=scored,
        extra={name: meta[name] for name in ("weight_version",) if name in meta},
    )


def _scored(own: Sequence[Any], top: Sequence[Any], count: int | None) -> list[Token]:
    """Each entry is a logprob, an id and a text."""
    return [
        scored_token(entry[1], entry[0], ((each[1], each[0]) for each in candidates or ()), count or 0)
        for entry, candidates in zip(own, top or [()] * len(own), strict=True)
    ]
