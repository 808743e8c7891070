"""OpenAI's chat and completions routes, which answer in text."""

import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from framework import Capabilities, EngineError, InvalidRequestError, UnsupportedError
from framework.backend import NEUTRAL_VALUES, ModelText, PreparedRequest, with_arguments_as, with_image_parts
from framework_remote import capabilities
from framework_remote.clients import llama_cpp, vllm
from framework_remote.clients.openai_reasoning import ReasoningHistory
from framework_remote.clients.openai_replies import read_reply
from framework_remote.clients.openai_responses import ResponsesClient
from framework_remote.clients.openai_tools import response_format, tool_fields
from framework_remote.clients.text_api import TextAPIClient
from framework_remote.endpoint import Endpoint
from framework_remote.failures import NoSuchRouteError, TransientError
from framework_remote.relay.constraints import Constraint
from framework_remote.relay.types import ChildRequest, OutputDelta
from framework_remote.relay.vllm_params import vllm_structured_outputs
from framework_remote.server_info import OWN_KIND, ServerInfo

_SEED_LIMIT = 2**31  # what every server's type can hold
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_TEMPLATE_FIELDS = ("chat_template_kwargs", "continue_final_message")
_CHAT_ONLY = ("images", "tools", "tool_choice", "json_schema")
_USE_RESPONSES = re.compile(r"v1/responses|responses API|not a chat model", re.IGNORECASE)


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


def _without_index(call: Any) -> Any:
    return {name: value for name, value in call.items() if name != "index"} if isinstance(call, Mapping) else call


def _route_key(request: PreparedRequest) -> tuple[bool, str | None]:
    """What decides whether a model takes a request on the chat route."""
    return bool(request.source.tools), request.source.reasoning_effort


class OpenAIChatClient(TextAPIClient):
    def __init__(self, server: ServerInfo, text: ModelText | None, *, may_use_responses: bool) -> None:
        super().__init__(server, text)
        is_hosted = text is None and server.kind in ("generic", "openai")
        self._responses = ResponsesClient(server) if may_use_responses and is_hosted else None
        self._refused_on_chat: set[tuple[bool, str | None]] = set()
        self._reasoning = ReasoningHistory(server.kind)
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
        is_unfit = (request.live and not self._variant.streams_stops) or self._needs_responses(request)
        splits = request.source.messages is not None and request.config.split_reasoning is not False
        thinks = splits and self._reasoning.model_thinks and not self.follows_contract
        return bool(request.config.stop and (is_unfit or thinks)) or super().watches_stops(request)

    def body(self, child: ChildRequest) -> dict[str, Any]:
        config, variant = child.request.config, self._variant
        honoured = self.capabilities.exact | set(self.capabilities.inexact)
        fields = {name: getattr(config, name) for name in _SAMPLING if name in honoured}
        for name in ("logit_bias", "ignore_eos"):
            fields[name] = None if getattr(config, name) == NEUTRAL_VALUES[name] else getattr(config, name)
        fields["thinking_token_budget"] = config.thinking_token_budget
        if self.follows_contract and config.logprobs:  # the server may have another default
            fields["logprobs_mode"] = "raw"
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

    def url(self, endpoint: Endpoint, child: ChildRequest) -> str:
        return f"{endpoint.api}/{'chat/' if self._chats(child) else ''}completions"

    async def body_for(self, endpoint: Endpoint, child: ChildRequest) -> dict[str, Any]:
        if self.server.kind == "vllm" and child.request.config.logprobs:
            await vllm.require_raw_logprobs(endpoint, self.server.model)
        slot = await self._slots.fields(endpoint, child) if self.server.kind == "llama.cpp" else {}
        return self.full_body(child) | slot

    async def parse(self, replies: AsyncGenerator[Any], child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        config, reader = child.request.config, self._reasoning.reader()
        has_stops = config.stop and self._chats(child) and not self.watches_stops(child.request)
        async for reply in replies:
            if self.follows_contract and any(choice.get("weight_versions") for choice in reply.get("choices") or ()):
                raise EngineError(
                    "the server's weights changed while it answered, which only an answer in ids can show"
                )
            delta = read_reply(reply, config.top_logprobs or 0, reader)
            if has_stops and delta.finish == "stop" and reader.is_thinking and self.watches_stops(child.request):
                raise TransientError(
                    "the server matched a stop inside the thinking; from now on stops are applied here"
                )
            yield delta

    def learn(self, refusal: str, child: ChildRequest, body: Mapping[str, Any]) -> None:
        if "max_completion_tokens" in refusal and "max_tokens" in body:  # OpenAI behind a gateway
            self._variant = replace(self._variant, chat_length_field="max_completion_tokens")
        elif not self._reasoning.learn(refusal):
            super().learn(refusal, child, body)

    async def exchange(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        if not self._needs_responses(child.request):
            has_begun = False
            try:
                async with contextlib.aclosing(super().exchange(endpoint, child)) as deltas:
                    async for delta in deltas:
                        has_begun = has_begun or not delta.inexact
                        yield delta
                return
            except (InvalidRequestError, NoSuchRouteError) as error:
                if has_begun or not (self._responses and self._chats(child) and _USE_RESPONSES.search(str(error))):
                    raise
                self._refused_on_chat.add(_route_key(child.request))
        if self._responses is not None:
            self._responses.check(child.request)
            async with contextlib.aclosing(self._responses.exchange(endpoint, child)) as deltas:
                async for delta in deltas:
                    yield delta

    def _needs_responses(self, request: PreparedRequest) -> bool:
        """A conversation that has reasoning items stays on the route that takes them."""
        if self._responses is None or (messages := request.source.messages) is None:
            return False
        return _route_key(request) in self._refused_on_chat or any(each.get("reasoning_items") for each in messages)

    def _chats(self, child: ChildRequest) -> bool:
        return self.text is None and child.request.source.messages is not None

    def _chat_fields(self, child: ChildRequest) -> dict[str, Any]:
        source, config = child.request.source, child.request.config
        images = [{"type": "image_url", "image_url": {"url": url}} for url in source.images]
        fields = {
            "messages": [self._as_sent(each) for each in with_image_parts(source.messages or [], images)],
            self._variant.chat_length_field: config.max_tokens,
            "logprobs": config.logprobs,
            "top_logprobs": config.top_logprobs,
            **{name: getattr(source, name) for name in _TEMPLATE_FIELDS},
        }
        if (effort := source.reasoning_effort) and self.server.kind == "llama.cpp":  # it reads no such field
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            fields["chat_template_kwargs"] = variables | source.chat_template_kwargs
        elif effort:
            fields["reasoning_effort"] = effort
        unfinished = {"add_generation_prompt": False} if source.continue_final_message else {}
        takes_choice = "tool_choice" in (*self.capabilities.exact, *self.capabilities.inexact)
        tools = tool_fields(
            source,
            takes_choice=takes_choice,
            takes_names=self._variant.takes_tool_names,
            needs_strict=self._variant.needs_strict_tools,
        )
        return {name: value for name, value in fields.items() if value} | unfinished | tools

    def _as_sent(self, message: Mapping[str, Any]) -> dict[str, Any]:
        sent = self._reasoning.as_sent(with_arguments_as(str, message))
        if isinstance(
            calls := sent.get("tool_calls"), list
        ):  # an index belongs to a stream, and strict servers refuse it
            sent["tool_calls"] = [_without_index(call) for call in calls]
        return sent

    def _completion_fields(self, child: ChildRequest) -> dict[str, Any]:
        request = child.request
        return {
            "prompt": request.prompt_token_ids or request.source.prompt,
            "max_tokens": request.config.max_tokens,  # sent even as null, since leaving it out means 16
            **({"logprobs": request.config.top_logprobs or 1} if request.config.logprobs else {}),
        }
