"""OpenAI's Responses API. Nothing is stored there: reasoning items travel in the assistant's message."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from framework import InferRequest, UnsupportedError
from framework.backend import NEUTRAL_VALUES, FinishReason, PreparedRequest, with_image_parts
from framework_remote import capabilities
from framework_remote.clients.history import turns
from framework_remote.clients.openai_replies import inexact_in, token_logprob
from framework_remote.clients.openai_tools import response_format
from framework_remote.clients.text_api import TextAPIClient, require_plain_chat
from framework_remote.endpoint import Endpoint
from framework_remote.relay.types import ChildRequest, OutputDelta, finish_reason
from framework_remote.server_info import OWN_KIND, ServerInfo

_FINISHES: Mapping[str, FinishReason] = {
    "completed": "stop",
    "max_output_tokens": "length",
    "content_filter": "content_filter",
}
_CHAT_ONLY = ("presence_penalty", "frequency_penalty", "logit_bias")
_THINKING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_KEPT = ("service_tier", "weight_version")  # on the response


class ResponsesClient(TextAPIClient):
    most_stops = 0
    checks_every_body = True

    def __init__(self, server: ServerInfo) -> None:
        super().__init__(server, None)
        self._is_own = server.kind == OWN_KIND
        self.capabilities = capabilities.OWN_RESPONSES if self._is_own else capabilities.RESPONSES
        self.isolates_cache = server.kind in (OWN_KIND, "vllm")
        self._may_encrypt = True

    def check(self, request: PreparedRequest) -> None:
        require_plain_chat(request.source, "the Responses API")
        for name in _CHAT_ONLY:  # a model may be found to need this route after the request was accepted
            if getattr(request.config, name) not in (None, NEUTRAL_VALUES[name]):
                raise UnsupportedError(f"this model needs the Responses API, which cannot do {name}")
        super().check(request)

    def url(self, endpoint: Endpoint, child: ChildRequest) -> str:
        return f"{endpoint.api}/responses"

    def body(self, child: ChildRequest) -> dict[str, Any]:
        source, config = child.request.source, child.request.config
        included = {"reasoning.encrypted_content": self._may_encrypt, "message.output_text.logprobs": config.logprobs}
        schema = child.constraint and response_format(child.constraint.value)["json_schema"]
        optional = {
            "max_output_tokens": config.max_tokens,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_logprobs": config.top_logprobs or None,
            "seed": child.seed(None) if self._is_own else None,
            "logprobs_mode": "raw" if self._is_own and config.logprobs else None,  # the server may have another default
            "include": [name for name, is_wanted in included.items() if is_wanted] or None,
            "reasoning": source.reasoning_effort and {"effort": source.reasoning_effort},
            "text": schema and {"format": {"type": "json_schema", **schema}},
            "cache_salt" if self.isolates_cache else "prompt_cache_key": child.cache_salt,
        }
        return {
            "model": self.server.model,
            "input": list(_input_items(source)),
            "stream": child.stream,
            "store": False,
            **_tool_fields(source),
            **{name: value for name, value in optional.items() if value is not None},
        }

    def learn(self, refusal: str, child: ChildRequest, body: Mapping[str, Any]) -> None:
        if "Encrypted content is not supported" in refusal:  # by a model that does not reason
            self._may_encrypt = False
        super().learn(refusal, child, body)

    async def parse(self, replies: AsyncGenerator[Any], child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        reader = _EventReader(child.request.config.top_logprobs or 0)
        async for reply in replies:
            for event in [reply] if "type" in reply else _as_events(reply):
                if (delta := reader.read(event)) is not None:
                    is_full = delta.completion_tokens == child.request.config.max_tokens
                    if self.server.kind == "llama.cpp" and delta.finish == "stop" and is_full:
                        delta.finish = "length"  # it calls every response completed
                    yield delta


def _input_items(source: InferRequest) -> Iterator[Mapping[str, Any]]:
    images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in source.images]
    for message, calls, answers in turns(with_image_parts(source.messages or [], images)):
        content = message["content"]
        if not isinstance(content, str):
            content = [{**part, "type": "input_text"} if part["type"] == "text" else part for part in content]
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": answers, "output": content}
            continue
        yield from message.get("reasoning_items") or ()
        if content or not calls:
            phase = {"phase": message["phase"]} if message.get("phase") else {}
            yield {"type": "message", "role": message["role"], "content": content, **phase}
        for call in calls:
            yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


def _tool_fields(source: InferRequest) -> dict[str, Any]:
    """`strict` is always given, since this API takes a tool for strict unless told."""
    if not source.tools:
        return {}
    tools = [
        {
            "type": "function",
            "name": function["name"],
            **({"description": function["description"]} if function.get("description") else {}),
            "parameters": function.get("parameters")
            or {"type": "object", "properties": {}, "additionalProperties": False},
            "strict": bool(function.get("strict")),
        }
        for function in (tool["function"] for tool in source.tools)
    ]
    choice: Any = source.tool_choice
    if isinstance(choice, dict):
        choice = {"type": "function", "name": choice["function"]["name"]}
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": source.parallel_tool_calls}


def _as_events(response: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """What a stream of this whole response would hold."""
    yield {"type": "response.created", "response": response}
    for at, item in enumerate(response["output"]):
        for part in (*(item.get("summary") or ()), *(item.get("content") or ())):
            kind = "reasoning_summary_text" if part["type"] == "summary_text" else part["type"]
            if kind == "reasoning_summary_text":
                yield {"type": "response.reasoning_summary_part.added"}
            text = part["refusal" if kind == "refusal" else "text"]
            yield {"type": f"response.{kind}.delta", "delta": text, "logprobs": part.get("logprobs")}
        yield {"type": "response.output_item.done", "output_index": at, "item": item}
    yield {"type": "response.completed", "response": response}


class _EventReader:
    def __init__(self, top_count: int) -> None:
        self._top_count = top_count
        self._calls: dict[Any, int] = {}  # for each call's item, how much of its arguments has come
        self._latest: Any = None
        self._has_thought = False

    def read(self, event: Mapping[str, Any]) -> OutputDelta | None:
        match event["type"]:
            case "response.created":
                return OutputDelta(model=event["response"].get("model"))
            case "response.output_text.delta":
                logprobs = [token_logprob(each, self._top_count) for each in event.get("logprobs") or ()]
                return OutputDelta(text=event["delta"], logprobs=logprobs)
            case "response.refusal.delta":
                return OutputDelta(fields={"refusal": event["delta"]})
            case "response.reasoning_summary_part.added" if self._has_thought:
                return OutputDelta(fields={"reasoning_content": "\n\n"})
            case kind if kind in _THINKING_EVENTS and event["delta"]:
                self._has_thought = True
                return OutputDelta(fields={"reasoning_content": event["delta"]})
            case "response.output_item.added" | "response.output_item.done" if event["item"]["type"] == "function_call":
                item = event["item"]
                self._latest = key = event.get("output_index", item["call_id"])
                return self._call(key, (item.get("arguments") or "")[self._calls.get(key, 0) :], item)
            case "response.function_call_arguments.delta":
                return self._call(event.get("output_index", self._latest), event["delta"], {})
            case "response.completed" | "response.incomplete" | "response.failed":
                return _ending(event["response"])
        return None

    def _call(self, key: Any, arguments: str, item: Mapping[str, Any]) -> OutputDelta:
        self._calls[key] = self._calls.get(key, 0) + len(arguments)
        call = {"index": key, "id": item.get("call_id"), "function": {"name": item.get("name"), "arguments": arguments}}
        return OutputDelta(fields={"tool_calls": [call]})


def _ending(response: Mapping[str, Any]) -> OutputDelta:
    usage, output = response.get("usage") or {}, response.get("output") or ()
    fields = {
        # An item with neither would be looked up by its id, and was not stored.
        "reasoning_items": [
            {name: value for name, value in item.items() if value is not None and name != "status"}
            for item in output
            if item["type"] == "reasoning" and (item.get("encrypted_content") or item.get("content"))
        ],
        "malformed_tool_call": response.get("malformed_tool_call"),  # this project's server says so
        "phase": next((item["phase"] for item in reversed(output) if item.get("phase")), None),
    }
    return OutputDelta(
        fields={name: value for name, value in fields.items() if value},
        finish=finish_reason((response.get("incomplete_details") or {}).get("reason") or response["status"], _FINISHES),
        prompt_tokens=usage.get("input_tokens"),
        completion_tokens=usage.get("output_tokens"),
        cached_tokens=(usage.get("input_tokens_details") or {}).get("cached_tokens"),
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
        model=response.get("model"),
        inexact=inexact_in(response),
        extra={name: response[name] for name in _KEPT if response.get(name) is not None},
    )
