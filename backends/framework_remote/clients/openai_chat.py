"""OpenAI's chat and completions routes, which answer in text."""

import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework import Capabilities, InvalidRequestError, UnsupportedError
from framework.backend import NEUTRAL_VALUES, ModelText, PreparedRequest, with_arguments_as, with_image_parts
from framework_remote import capabilities
from framework_remote.clients import llama_cpp, vllm
from framework_remote.clients.base import ServerClient
from framework_remote.clients.openai_replies import read_reply
from framework_remote.clients.openai_tools import response_format, tool_fields, with_whole_calls
from framework_remote.endpoint import Endpoint
from framework_remote.relay.constraints import Constraint
from framework_remote.relay.types import ChildRequest, OutputDelta
from framework_remote.relay.vllm_params import vllm_structured_outputs
from framework_remote.server_info import OWN_KIND, ServerInfo

_MOST_STOPS = 4
_SEED_LIMIT = 2**31  # what every server's type can hold
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_TEMPLATE_FIELDS = ("chat_template_kwargs", "continue_final_message")
_CHAT_ONLY = ("images", "tools", "tool_choice", "json_schema")
_OWNERS = {"llamacpp": "llama.cpp", "vllm": "vllm", "library": "ollama", "lmdeploy": "lmdeploy", OWN_KIND: OWN_KIND}


@dataclass(frozen=True, kw_only=True)
class _Variant:
    """How one kind of server departs from the protocol."""

    capabilities: Capabilities = capabilities.OPENAI
    chat_length_field: str = "max_tokens"
    renamed: Mapping[str, str] = field(default_factory=dict)
    always: Mapping[str, Any] = field(default_factory=dict)
    template_fields: tuple[str, ...] = ()
    takes_ids: bool = True
    takes_any_seed: bool = False
    takes_raw_text: bool = True
    streams_stops: bool = True
    takes_tool_names: bool = True  # as `tool_choice`
    needs_strict_tools: bool = False  # or it lets a forced call have any arguments
    salt_field: str | None = None
    constraint_fields: Callable[[Constraint | None], Mapping[str, Any]] | None = None  # where it has its own
    stream_options: Mapping[str, bool] = field(default_factory=dict)


_VARIANTS = {
    "generic": _Variant(),
    "openai": _Variant(chat_length_field="max_completion_tokens", salt_field="prompt_cache_key"),
    "ollama": _Variant(capabilities=capabilities.OLLAMA, takes_ids=False, takes_raw_text=False),
    "lmdeploy": _Variant(capabilities=capabilities.LMDEPLOY, takes_ids=False),
    "vllm": _Variant(
        capabilities=capabilities.VLLM_TEXT,
        template_fields=_TEMPLATE_FIELDS,
        constraint_fields=vllm_structured_outputs,
        needs_strict_tools=True,
        salt_field="cache_salt",
        stream_options={"continuous_usage_stats": True},
    ),
    OWN_KIND: _Variant(
        capabilities=capabilities.OWN_TEXT,
        template_fields=_TEMPLATE_FIELDS,
        takes_any_seed=True,
        salt_field="cache_salt",
        constraint_fields=vllm_structured_outputs,
    ),
    "llama.cpp": _Variant(
        capabilities=capabilities.LLAMA_CPP_TEXT,
        renamed={"repetition_penalty": "repeat_penalty"},
        always={**llama_cpp.CONTRACT_SAMPLING, "timings_per_token": True},
        streams_stops=False,  # it holds back what may begin a stop, and loses that if the answer ends there
        template_fields=("chat_template_kwargs",),
        takes_tool_names=False,
        constraint_fields=llama_cpp.constraint_fields,
    ),
}


def takes_ids(server: ServerInfo) -> bool:
    return _VARIANTS[server.kind].takes_ids


async def describe(kind: str, model: str, endpoint: Endpoint) -> ServerInfo:
    if kind == "auto" and endpoint.host.endswith((".openai.com", ".openai.azure.com")):
        kind = "openai"
    if kind in ("auto", "llama.cpp"):
        entries = await _listed_models(endpoint)
        owners = (_OWNERS.get(str(entry.get("owned_by"))) for entry in entries)
        kind = next(filter(None, owners), "generic") if kind == "auto" else kind
        if kind == "llama.cpp":
            return await llama_cpp.describe(model, endpoint, entries)
    return await vllm.describe(model, endpoint) if kind in ("vllm", OWN_KIND) else ServerInfo(kind=kind, model=model)


async def _listed_models(endpoint: Endpoint) -> list[Any]:
    try:
        listing = await endpoint.fetch_if_served(f"{endpoint.api}/models")
    except InvalidRequestError:
        return []
    entries = listing.get("data") if isinstance(listing, dict) else listing
    return [entry for entry in entries or () if isinstance(entry, dict)]


def _overlap(stops: Sequence[str]) -> bool:
    """Servers take the first stop listed, not the earliest. That is mended here, unless one cuts into another."""
    return any(
        first[at:].startswith(second) or second.startswith(first[at:])
        for first, second in itertools.permutations(stops, 2)
        for at in range(1, len(first))
    )


class OpenAIChatClient(ServerClient):
    def __init__(self, server: ServerInfo, text: ModelText | None) -> None:
        super().__init__(server, text)
        self._variant = _VARIANTS[server.kind]
        able = self._variant.capabilities
        self.capabilities = capabilities.without(able, *_CHAT_ONLY) if text else able
        self._slots = llama_cpp.SlotOptions()
        self.follows_contract = server.kind == OWN_KIND
        self.isolates_cache = self._variant.salt_field == "cache_salt" or server.kind == "llama.cpp"

    def check(self, request: PreparedRequest) -> None:
        source = request.source
        if self.text is None:
            if source.messages is None and not self._variant.takes_raw_text:
                raise UnsupportedError(
                    f"a {self.server.kind} server puts raw text into its chat template; send messages"
                )
            if source.messages is None and source.images:
                raise UnsupportedError("this server takes images only with messages")
            if source.messages is None and request.reply.constrained and not self._variant.constraint_fields:
                raise UnsupportedError("this server takes json_schema only with messages")
            if source.tools and not self.server.template_takes_tools:
                raise InvalidRequestError("the server's chat template ignores tools; start it with one that takes them")
            for name in _TEMPLATE_FIELDS:
                if getattr(source, name) and name not in self._variant.template_fields:
                    raise UnsupportedError(f"this server cannot do {name}; load the engine with tokenizer=")
        super().check(request)

    def watches_stops(self, request: PreparedRequest) -> bool:
        """The server gets the stops where it can apply them, since hanging up loses its count of tokens."""
        stops = request.config.stop
        unfit = request.config.include_stop_str_in_output or (request.live and not self._variant.streams_stops)
        # A server's stop could match inside the thinking, or make a cut answer pass for one that broke its constraint.
        unfit = unfit or request.config.split_reasoning or request.reply.constrained
        return len(stops) > _MOST_STOPS or bool(stops and unfit) or _overlap(stops)

    def body(self, child: ChildRequest) -> dict[str, Any]:
        config, variant = child.request.config, self._variant
        honoured = self.capabilities.exact | set(self.capabilities.inexact)
        fields = {name: getattr(config, name) for name in _SAMPLING if name in honoured}
        for name in ("logit_bias", "ignore_eos"):
            fields[name] = None if getattr(config, name) == NEUTRAL_VALUES[name] else getattr(config, name)
        fields["thinking_token_budget"] = config.thinking_token_budget
        if self.follows_contract and config.split_reasoning is False:
            fields["split_reasoning"] = False
        if child.constraint is not None:
            own = variant.constraint_fields
            fields |= own(child.constraint) if own else {"response_format": response_format(child.constraint.value)}
        if variant.salt_field and (self.isolates_cache or self._chats(child)):
            fields[variant.salt_field] = child.cache_salt
        fields["seed"] = child.seed(None if variant.takes_any_seed else _SEED_LIMIT)
        fields["stop"] = None if self.watches_stops(child.request) else config.stop or None
        fields["stream_options"] = {"include_usage": True, **variant.stream_options} if child.stream else None
        return {
            "model": self.server.model if self.server.kind == "llama.cpp" else child.adapter or self.server.model,
            "stream": child.stream,
            **(self._chat_fields(child) if self._chats(child) else self._completion_fields(child)),
            **{variant.renamed.get(name, name): value for name, value in fields.items() if value is not None},
            **variant.always,
        }

    def generate(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        deltas, source = self._read(endpoint, child), child.request.source
        return with_whole_calls(deltas, source) if source.tools else deltas

    async def _read(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        if self.server.kind == "vllm" and child.request.config.logprobs:
            await vllm.require_raw_logprobs(endpoint, self.server.model)
        url = f"{endpoint.api}/{'chat/' if self._chats(child) else ''}completions"
        body = self.full_body(child)
        if self.server.kind == "llama.cpp":
            body |= await self._slots.fields(endpoint, child)
        async with contextlib.aclosing(endpoint.replies(url, body, stream=child.stream)) as replies:
            async for reply in replies:
                delta = read_reply(reply, child.request.config.top_logprobs or 0)
                if child.request.config.split_reasoning is False and "reasoning_content" in delta.fields:
                    delta.inexact = {**delta.inexact, "split_reasoning": "the server splits the thinking off"}
                yield delta

    def _chats(self, child: ChildRequest) -> bool:
        return self.text is None and child.request.source.messages is not None

    def _chat_fields(self, child: ChildRequest) -> dict[str, Any]:
        source, config = child.request.source, child.request.config
        images = [{"type": "image_url", "image_url": {"url": url}} for url in source.images]
        fields = {
            "messages": [with_arguments_as(str, each) for each in with_image_parts(source.messages or [], images)],
            self._variant.chat_length_field: config.max_tokens,
            "logprobs": config.logprobs,
            "top_logprobs": config.top_logprobs,
            **{name: getattr(source, name) for name in _TEMPLATE_FIELDS},
        }
        unfinished = {"add_generation_prompt": False} if source.continue_final_message else {}
        takes_choice = "tool_choice" in (*self.capabilities.exact, *self.capabilities.inexact)
        tools = tool_fields(
            source,
            takes_choice=takes_choice,
            takes_names=self._variant.takes_tool_names,
            needs_strict=self._variant.needs_strict_tools,
        )
        return {name: value for name, value in fields.items() if value} | unfinished | tools

    def _completion_fields(self, child: ChildRequest) -> dict[str, Any]:
        request = child.request
        return {
            "prompt": request.prompt_token_ids or request.source.prompt,
            "max_tokens": request.config.max_tokens,  # sent even as null, since leaving it out means 16
            **({"logprobs": request.config.top_logprobs or 1} if request.config.logprobs else {}),
        }
