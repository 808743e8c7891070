"""Parses the events of a streamed reply from the Messages API."""

import json
from collections.abc import Mapping
from typing import Any

from framework.backend import FinishReason, merge_delta
from framework_remote.clients.openai_replies import inexact_in
from framework_remote.relay.types import OutputDelta, finish_reason

_FINISHES: Mapping[str, FinishReason] = {
    **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "tool_use": "tool_calls",
    **dict.fromkeys(("refusal", "schema_enforcement_failed"), "content_filter"),
}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")  # none includes another


class EventReader:
    def __init__(self) -> None:
        self._usage: dict[str, Any] = {}
        self._thinking: dict[int, dict[str, Any]] = {}  # the open blocks, by index

    def read(self, event: Mapping[str, Any]) -> OutputDelta | None:
        match event["type"]:
            case "message_start":
                delta = self._counted(event["message"].get("usage"))
                delta.model, delta.completion_tokens = (
                    event["message"].get("model"),
                    None,
                )  # only the last count is whole
                return delta
            case "content_block_start":
                return self._start(event["index"], event["content_block"])
            case "content_block_delta":
                return self._grow(event["index"], event["delta"])
            case "content_block_stop":
                block = self._thinking.pop(event["index"], {})
                # One that was cut has no signature, and would be refused.
                return (
                    OutputDelta(fields={"thinking_blocks": [block]})
                    if block.get("signature") or block.get("data")
                    else None
                )
            case "message_delta":
                delta, ending = self._counted(event.get("usage")), event["delta"]
                delta.finish, delta.stop_reason = (
                    finish_reason(ending["stop_reason"], _FINISHES),
                    ending.get("stop_sequence"),
                )
                delta.inexact = inexact_in(event)
                if explanation := (ending.get("stop_details") or {}).get("explanation"):
                    delta.fields = {"refusal": explanation}
                if event.get("malformed_tool_call"):  # this project's server says so
                    delta.fields = {**delta.fields, "malformed_tool_call": True}
                return delta
            case "message":
                raise ValueError("a stream was asked for")
        return None

    def _start(self, index: int, block: Mapping[str, Any]) -> OutputDelta | None:
        match block["type"]:
            case "text":
                return OutputDelta(text=block["text"])
            case "thinking" | "redacted_thinking":
                self._thinking[index] = dict(block)
                return OutputDelta(fields={"reasoning_content": block["thinking"]}) if block.get("thinking") else None
            case "tool_use":
                function = {
                    "name": block["name"],
                    "arguments": json.dumps(block["input"]) if block.get("input") else "",
                }
                return OutputDelta(fields={"tool_calls": [{"index": index, "id": block["id"], "function": function}]})
        return None

    def _grow(self, index: int, change: Mapping[str, Any]) -> OutputDelta | None:
        match change["type"]:
            case "text_delta":
                return OutputDelta(text=change["text"])
            case "input_json_delta":
                return OutputDelta(
                    fields={"tool_calls": [{"index": index, "function": {"arguments": change["partial_json"]}}]}
                )
            case "thinking_delta" if change["thinking"]:
                merge_delta(self._thinking[index], {"thinking": change["thinking"]})
                return OutputDelta(fields={"reasoning_content": change["thinking"]})
            case "signature_delta":
                merge_delta(self._thinking[index], {"signature": change["signature"]})
        return None

    def _counted(self, usage: Mapping[str, Any] | None) -> OutputDelta:
        self._usage |= {name: value for name, value in (usage or {}).items() if value is not None}
        return OutputDelta(
            prompt_tokens=sum(self._usage.get(name, 0) for name in _PROMPT_COUNTS) or None,
            completion_tokens=self._usage.get("output_tokens"),
            cached_tokens=self._usage.get("cache_read_input_tokens"),
            reasoning_tokens=self._usage.get("output_tokens_details", {}).get("thinking_tokens"),
        )
