"""The body of Anthropic's /v1/messages. Its content blocks become a chat's messages."""

import json
from typing import Any

from framework.bodies.common import (
    Arguments,
    InputPolicy,
    function_tool,
    read_config,
    read_template_options,
    read_tools,
    require_function,
    tool_call,
)
from framework.bodies.constraints import read_output_format
from framework.bodies.fields import Fields, set_once, shown
from framework.contract.errors import InvalidRequestError, UnsupportedError

_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_REFUSED: dict[str, tuple[Any, ...]] = {
    "container": (),
    "mcp_servers": ([],),
    "context_management": ({}, {"edits": []}, _KEEP_THINKING),
}


def read_messages(fields: Fields, policy: InputPolicy) -> Arguments:
    config, request = read_config(fields), read_template_options(fields)
    set_once(config, "stop", fields.get("stop_sequences") or None, "stop_sequences")
    config |= fields.pick(("logprobs", "top_logprobs"))
    output = fields.inner("output_config")
    set_once(config, "json_schema", read_output_format(output.inner("format")), "output_config.format")
    set_once(config, "json_schema", read_output_format(fields.inner("output_format")), "output_format")
    set_once(request, "reasoning_effort", output.get("effort", str), "output_config.effort")
    output.finish()
    _read_thinking(fields.inner("thinking"), request, config)
    fields.allow("inference_geo", "speed", "diagnostics")
    fields.refuse_unless(_REFUSED)

    request |= _read_tools(fields)
    request["messages"] = messages = _read_conversation(fields, policy)
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        request.setdefault("continue_final_message", True)  # a prefill
    return Arguments(request, config)


def _read_thinking(thinking: Fields, request: dict[str, Any], config: dict[str, Any]) -> None:
    kind = thinking.get("type", str, "adaptive")
    if kind == "enabled":
        request.setdefault("reasoning_effort", "medium")
        set_once(config, "thinking_token_budget", thinking.get("budget_tokens", int), "thinking.budget_tokens")
    elif kind == "disabled":
        request["reasoning_effort"] = "none"
    elif kind != "adaptive":
        raise UnsupportedError(f"this server cannot do thinking.type={shown(kind)}")
    thinking.allow("display")
    thinking.finish()


def _read_tools(fields: Fields) -> dict[str, Any]:
    request: dict[str, Any] = {"tools": tools} if (tools := read_tools(fields, _tool)) else {}
    choice = fields.inner("tool_choice")
    if (kind := choice.get("type", str)) == "tool":
        request["tool_choice"] = {"type": "function", "function": {"name": choice.require("name", str)}}
    elif kind in _TOOL_CHOICES:
        request["tool_choice"] = _TOOL_CHOICES[kind]
    elif kind is not None:
        raise InvalidRequestError(f"tool_choice.type is auto, any, tool or none, not {shown(kind)}")
    if choice.get("disable_parallel_tool_use", bool):
        request["parallel_tool_calls"] = False
    choice.finish()
    return request


def _tool(fields: Fields) -> dict[str, Any]:
    require_function(fields, "custom")
    tool = function_tool(fields, "input_schema")
    if examples := fields.get("input_examples", list):
        function = tool["function"]
        function["parameters"] = {**function.get("parameters", {}), "examples": examples}
    fields.allow("cache_control", "eager_input_streaming")
    fields.finish()
    return tool


def _read_conversation(fields: Fields, policy: InputPolicy) -> list[dict[str, Any]]:
    policy.check_length(len(fields.require("messages", list)))
    turns: list[tuple[str, list[Fields]]] = []
    if system := _blocks(fields, "system") if fields.get("system") else None:
        turns.append(("system", system))
    for message in fields.each("messages"):
        if (role := message.require("role", str)) not in ("user", "assistant", "system"):
            raise InvalidRequestError(f"{message.where}.role is user, assistant or system, not {shown(role)}")
        message.require("content")
        if not turns or turns[-1][0] != role:  # the API joins messages of one role into a turn
            turns.append((role, []))
        turns[-1][1].extend(_blocks(message, "content"))
        message.allow("id")
        message.finish()
    messages = []
    for role, blocks in turns:
        messages += [_assistant_turn(blocks)] if role == "assistant" else _other_turn(role, blocks, policy)
    return messages


def _blocks(fields: Fields, name: str) -> list[Fields]:
    if isinstance(content := fields.get(name, str | list[Any]), str):
        return [Fields({"type": "text", "text": content}, fields.where)]
    return list(fields.each(name))


def _assistant_turn(blocks: list[Fields]) -> dict[str, Any]:
    texts, thoughts, calls = [], [], []
    follows_text = False  # a block of text that is whole in itself, as one that cites a source is not
    for block in blocks:
        match kind := block.require("type", str):
            case "text":
                if text := block.require("text", str):
                    is_whole = not block.get("citations")
                    texts.append("\n" * (follows_text and is_whole) + text)
                    follows_text = is_whole
            case "thinking":
                thoughts.append(block.require("thinking", str))
                block.allow("signature")
            case "redacted_thinking":  # only its maker can read it
                block.allow("data")
            case "tool_use":
                arguments = json.dumps(block.require("input", dict), ensure_ascii=False)
                calls.append(tool_call(block.require("id", str), block.require("name", str), arguments))
                block.allow("caller")
            case _:
                raise _unknown_block(block)
        follows_text &= kind == "text"  # text around a call keeps its own spacing
        _finish(block)
    more = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(texts), **{name: value for name, value in more.items() if value}}


def _other_turn(role: str, blocks: list[Fields], policy: InputPolicy) -> list[dict[str, Any]]:
    """Each tool result is a message of its own, and templates want them right after the calls."""
    results, parts = [], []
    for block in blocks:
        if block.require("type", str) != "tool_result":
            parts.append(_part(block, policy))
            continue
        content = [_part(each, policy) for each in _blocks(block, "content")]
        if block.get("is_error", bool):  # chat templates have no place for the flag
            first = content.pop(0)["text"] if content and content[0]["type"] == "text" else ""
            content.insert(0, {"type": "text", "text": f"Error: {first}"})
        results.append({"role": "tool", "content": content, "tool_call_id": block.require("tool_use_id", str)})
        block.refuse_unless({"status": ("completed",)})
        _finish(block)
    return [*results, {"role": role, "content": parts}] if parts or not results else results


def _part(block: Fields, policy: InputPolicy) -> dict[str, Any]:
    match block.require("type", str):
        case "text":
            part = {"type": "text", "text": block.require("text", str)}
        case "image":
            part = policy.image_part(_image_source(block.inner("source")))
        case _:
            raise _unknown_block(block)
    _finish(block)
    return part


def _image_source(source: Fields) -> str:
    if (kind := source.require("type", str)) not in ("base64", "url"):
        raise UnsupportedError(f"this server cannot do {source.where}.type={shown(kind)}")
    # The declared type is not needed, since the bytes tell it.
    url: str = source.require("url", str) if kind == "url" else f"data:image/png;base64,{source.require('data', str)}"
    source.allow("media_type")
    source.finish()
    return url


def _finish(block: Fields) -> None:
    block.allow("cache_control", "citations", "parsed_output")
    block.finish()


def _unknown_block(block: Fields) -> UnsupportedError:
    return UnsupportedError(f"{block.where} has the type {shown(block.get('type'))}, which this server does not take")
