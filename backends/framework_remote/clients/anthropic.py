"""Anthropic's Messages API. Signed thinking travels in the assistant's message, as `thinking_blocks`."""

import hashlib
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any
from urllib.parse import quote

from framework import InferRequest, InvalidRequestError, UnsupportedError
from framework.backend import NEUTRAL_VALUES, PreparedRequest, with_image_parts
from framework_remote import capabilities
from framework_remote.clients import discovery
from framework_remote.clients.anthropic_events import EventReader
from framework_remote.clients.anthropic_schemas import supported_schema
from framework_remote.clients.history import as_object, turns
from framework_remote.clients.text_api import TextAPIClient, require_plain_chat
from framework_remote.endpoint import Endpoint
from framework_remote.relay.types import ChildRequest, OutputDelta
from framework_remote.server_info import OWN_KIND, ServerInfo

_DEFAULT_MAX_TOKENS = 4096  # the API needs a number, and this is for a server that states no limit
_LEAST_BUDGET = 1024
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 32768}
_CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")


async def describe(model: str, endpoint: Endpoint) -> ServerInfo:
    if not endpoint.host.endswith(".anthropic.com"):  # llama.cpp, vLLM and this project's server have the API too
        server = await discovery.describe("auto", model, endpoint)
        if server.states_model:
            return server
    try:
        card = await endpoint.fetch_if_served(f"{endpoint.api}/models/{quote(model, safe='')}") or {}
    except InvalidRequestError:
        card = {}
    kinds = ((card.get("capabilities") or {}).get("thinking") or {}).get("types") or {}
    return ServerInfo(
        kind="anthropic",
        model=model,
        context=card.get("max_input_tokens") or 0,
        max_output_tokens=card.get("max_tokens") or 0,
        adaptive_thinking=(kinds.get("adaptive") or {}).get("supported", True),
    )


class AnthropicClient(TextAPIClient):
    checks_every_body = True

    def __init__(self, server: ServerInfo) -> None:
        super().__init__(server, None)
        self._is_own = server.kind == OWN_KIND
        self.capabilities = capabilities.OWN_MESSAGES if self._is_own else capabilities.ANTHROPIC
        self.isolates_cache = self._is_own

    def check(self, request: PreparedRequest) -> None:
        source = request.source
        require_plain_chat(source, "the Messages API", takes_prefill=True)
        if source.messages and (source.messages[-1]["role"] == "assistant") != source.continue_final_message:
            raise UnsupportedError(
                "the Messages API continues a last message if, and only if, it is the assistant's; "
                "set continue_final_message to match"
            )
        super().check(request)

    def watches_stops(self, request: PreparedRequest) -> bool:
        """It refuses a stop that is all whitespace."""
        return any(stop.isspace() for stop in request.config.stop) or super().watches_stops(request)

    def streams(self, request: PreparedRequest) -> bool:
        """It refuses to give a whole reply that might take long."""
        return True

    def url(self, endpoint: Endpoint, child: ChildRequest) -> str:
        return f"{endpoint.api}/messages"

    def body(self, child: ChildRequest) -> dict[str, Any]:
        source, config, server = child.request.source, child.request.config, self.server
        most = server.max_output_tokens or (server.context if self._is_own else 0) or _DEFAULT_MAX_TOKENS
        max_tokens = min(config.max_tokens or most, server.max_output_tokens or config.max_tokens or most)
        thinking, output = self._thinking(child, max_tokens)
        if child.constraint is not None:
            output["format"] = {"type": "json_schema", "schema": self._schema(child.constraint.value)}
        system, messages = _conversation(source)
        # Anthropic's defaults are the neutral values, and its newer models refuse these fields whatever they hold.
        sampling = {name: getattr(config, name) for name in ("temperature", "top_p", "top_k")}
        if server.kind == "anthropic":
            sampling = {name: value for name, value in sampling.items() if value != NEUTRAL_VALUES[name]}
        optional = {
            **sampling,
            **({"seed": child.seed(None), "cache_salt": child.cache_salt} if self._is_own else {}),
            "system": system or None,
            "stop_sequences": None if self.watches_stops(child.request) else config.stop or None,
            "thinking": thinking,
            "output_config": output or None,
        }
        return {
            "model": server.model,
            "max_tokens": max_tokens,
            "messages": messages,
            "stream": True,
            **self._tool_fields(source),
            **{name: value for name, value in optional.items() if value is not None},
        }

    async def parse(self, replies: AsyncGenerator[Any], child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        reader, effort = EventReader(), child.request.source.reasoning_effort
        inexact = {}
        if effort not in (None, "none") and not self.server.adaptive_thinking:
            inexact["reasoning_effort"] = "this model takes only a thinking budget, which stands in for it"
        elif effort == "minimal":
            inexact["reasoning_effort"] = "the lowest effort is low"
        async for event in replies:
            if (delta := reader.read(event)) is not None:
                delta.inexact, inexact = {**delta.inexact, **inexact}, {}
                yield delta

    def _schema(self, schema: Mapping[str, Any]) -> Any:
        return supported_schema(schema) if self.server.kind == "anthropic" else schema

    def _thinking(self, child: ChildRequest, max_tokens: int) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """The `thinking` field, and its part of `output_config`."""
        effort, budget = child.request.source.reasoning_effort, child.request.config.thinking_token_budget
        if effort == "none" or (budget == 0 and not self._is_own):
            return {"type": "disabled"}, {}
        output = {"effort": "low" if effort == "minimal" else effort} if effort else {}
        if effort and not self.server.adaptive_thinking:
            budget, output = budget or max(min(_BUDGETS[effort], max_tokens // 2), _LEAST_BUDGET), {}
        if budget is not None:
            return {"type": "enabled", "budget_tokens": budget}, output
        return {"type": "adaptive", "display": "summarized"} if effort else None, output

    def _tool_fields(self, source: InferRequest) -> dict[str, Any]:
        tools = []
        for function in (tool["function"] for tool in source.tools):
            schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
            tool = {
                "name": function["name"],
                "input_schema": self._schema(schema) if function.get("strict") else schema,
            }
            tools.append(tool | {name: function[name] for name in ("description", "strict") if function.get(name)})
        if isinstance(source.tool_choice, dict):
            choice = {"type": "tool", "name": source.tool_choice["function"]["name"]}
        else:
            choice = {"type": "any" if source.tool_choice == "required" else source.tool_choice}
        if not source.parallel_tool_calls and source.tool_choice != "none":
            choice["disable_parallel_tool_use"] = True
        return {"tools": tools, "tool_choice": choice} if tools else {}


def _conversation(source: InferRequest) -> tuple[list[Any], list[dict[str, Any]]]:
    """The system prompt's blocks, and the messages. Results of calls go together in one message of the user's."""
    messages: list[dict[str, Any]] = []
    for message, calls, answers in turns(with_image_parts(source.messages or [], [*map(_image, source.images)])):
        role, content = message["role"], message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        blocks = [part for part in parts if part.get("text") != ""]  # it refuses an empty one
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": _call_id(answers), "content": content}
            role, blocks = "user", [result | ({"is_error": True} if message.get("is_error") else {})]
        elif role == "assistant":
            uses = [
                {"type": "tool_use", "id": _call_id(call.id), "name": call.name, "input": as_object(call)}
                for call in calls
            ]
            blocks = [*(message.get("thinking_blocks") or ()), *blocks, *uses]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    system = messages.pop(0)["content"] if messages[0]["role"] == "system" else []
    return system, messages


def _image(data_url: str) -> dict[str, Any]:
    kind, _, data = data_url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}


def _call_id(given: str) -> str:
    """Another provider's may have characters that this one refuses."""
    return given if _CALL_ID.fullmatch(given) else f"call_{hashlib.sha256(given.encode()).hexdigest()[:24]}"
