"""Anthropic's /v1/messages. Each part of the reply is one content block."""

import uuid
from collections.abc import Iterable
from typing import Any

import pydantic_core

from framework import UnsupportedError
from framework.bodies import Fields, read_messages
from framework_server.apis.single_choice import SingleChoiceHandler, build_call
from framework_server.handler import RequestContext
from framework_server.parts import Part, PartEvent

_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # nothing checks it, but clients drop thinking that has none from their history


def count_tokens(fields: Fields, context: RequestContext) -> dict[str, int]:
    call = build_call(fields, read_messages(fields, context.policy), context.model)
    return {"input_tokens": len(context.model.tokenize(call.request))}


class MessagesHandler(SingleChoiceHandler):
    def __init__(self, fields: Fields, context: RequestContext) -> None:
        model = context.model
        super().__init__(call := build_call(fields, read_messages(fields, context.policy), model), model)
        if call.config.logprobs or call.config.top_logprobs:
            raise UnsupportedError("this API's response has no place for logprobs; use /v1/chat/completions")
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
        }
        # A stream's first event has the count, which the engine gives only with its last chunk.
        counts_now = call.config.stream and model.may_fit(call.request)
        self._prompt_tokens = len(model.prompt_ids(call.request) or ()) if counts_now else 0

    def _first_events(self) -> Iterable[Any]:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        start: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._header | start | self._extras}

    def _part_events(self, event: PartEvent) -> Iterable[Any]:
        part = event.part
        if event.action == "open":
            yield {"type": "content_block_start", "index": part.index, "content_block": _block(part, is_empty=True)}
        elif event.action == "delta":
            kind, name = _DELTAS[part.kind]
            yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, name: event.delta}}
        else:
            if part.kind == "thinking":
                delta = {"type": "signature_delta", "signature": _SIGNATURE}
                yield {"type": "content_block_delta", "index": part.index, "delta": delta}
            yield {"type": "content_block_stop", "index": part.index}

    def _final_body(self) -> dict[str, Any]:
        content = [_block(part, is_empty=False) for part in self._stream.parts]
        return {**self._header, "content": content, **self._ending(), "usage": self._usage_body(), **self._extras}

    def _final_events(self) -> Iterable[Any]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage_body(), **self._extras}
        yield {"type": "message_stop"}

    def _ending(self) -> dict[str, Any]:
        reason, cause = self._finish_reason, self._stop_reason
        calls = [part for part in self._stream.parts if part.kind == "call"]
        if reason == "length":
            name = "model_context_window_exceeded" if cause in ("max_model_len", "num_blocks") else "max_tokens"
        elif reason == "content_filter":
            name = "schema_enforcement_failed" if cause == "json_schema" else "refusal"
        elif calls and not any(call.is_broken for call in calls):  # a client runs every call of a `tool_use` turn
            name = "tool_use"
        else:
            name = "stop_sequence" if cause in self.calls[0].config.stop else "end_turn"
        return {"stop_reason": name, "stop_sequence": cause if name == "stop_sequence" else None}

    def _usage_body(self) -> dict[str, int]:
        """`input_tokens` leaves the cached ones out."""
        cached = self._usage.prompt_tokens_details.cached_tokens
        return {
            "input_tokens": self._usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._usage.completion_tokens,
        }


def _block(part: Part, *, is_empty: bool) -> dict[str, Any]:
    text = "" if is_empty else part.text
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": "" if is_empty else _SIGNATURE}
    if part.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": _arguments(text)}


def _arguments(text: str) -> dict[str, Any]:
    """Of a broken call, those that are whole, which is also what Anthropic's client makes of its stream."""
    try:
        value = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
