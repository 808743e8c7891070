"""The body of OpenAI's /v1/responses. Its items become a chat's messages."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field

from framework.bodies.common import (
    Arguments,
    InputPolicy,
    function_tool,
    only_allowed,
    read_config,
    read_template_options,
    read_tools,
    require_function,
    tool_call,
)
from framework.bodies.constraints import read_output_format
from framework.bodies.fields import Fields, set_once, shown
from framework.contract.errors import InvalidRequestError, UnsupportedError

_REFUSED: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ([],),
    "conversation": (),
    "prompt": (),
}
_Names = Annotated[list[str], Field(fail_fast=True)]
_ROLES = ("user", "assistant", "system", "developer")


def _no_item(item_id: str) -> Any:
    raise UnsupportedError("an item_reference needs the server that stored the item")


def read_responses(
    fields: Fields,
    policy: InputPolicy,
    earlier: Sequence[dict[str, Any]] = (),
    find_item: Callable[[str], Any] = _no_item,
) -> Arguments:
    """`earlier` is the conversation that `previous_response_id` names. Any `instructions` are the first message."""
    config, request = read_config(fields), read_template_options(fields)
    set_once(config, "max_tokens", fields.get("max_output_tokens"), "max_output_tokens")
    config |= fields.pick(("logprobs", "top_logprobs"))
    # What else it can name belongs to hosted tools, or is reasoning that comes in the clear here.
    if "message.output_text.logprobs" in fields.get("include", _Names, ()):
        config["logprobs"] = True

    text = fields.inner("text")
    set_once(config, "json_schema", read_output_format(text.inner("format")), "text.format")
    text.refuse_unless({"verbosity": ("medium",)})
    text.finish()
    reasoning = fields.inner("reasoning")
    set_once(request, "reasoning_effort", reasoning.get("effort", str), "reasoning.effort")
    reasoning.allow("summary", "generate_summary")
    reasoning.refuse_unless({"context": ("auto",), "mode": ("standard",)})
    reasoning.finish()
    fields.allow("max_tool_calls", "client_metadata")  # it counts only calls of hosted tools
    fields.refuse_unless(_REFUSED)

    request |= _read_tools(fields)
    instructions = fields.get("instructions", str)
    opening = [{"role": "system", "content": instructions}] if instructions else []
    request["messages"] = [*opening, *earlier, *_read_input(fields, policy, len(earlier), find_item)]
    return Arguments(request, config)


def _read_tools(fields: Fields) -> dict[str, Any]:
    tools, request = read_tools(fields, _tool), fields.pick(("tool_choice", "parallel_tool_calls"))
    if tools:
        request["tools"] = tools
    if isinstance(request.get("tool_choice"), dict):
        choice = fields.inner("tool_choice")
        if choice.get("type", str) == "allowed_tools":
            return request | only_allowed(tools, choice)
        require_function(choice, "function")
        request["tool_choice"] = {"type": "function", "function": {"name": choice.require("name", str)}}
        choice.finish()
    return request


def _tool(fields: Fields) -> dict[str, Any]:
    require_function(fields, "function")
    tool = function_tool(fields, "parameters")
    fields.allow("output_schema")
    fields.finish()
    return tool


def _read_input(
    fields: Fields, policy: InputPolicy, before: int, find_item: Callable[[str], Any]
) -> list[dict[str, Any]]:
    given = fields.get("input", str | list[Any], []) if before or "instructions" in fields else fields.require("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    policy.check_length(before + len(fields.get("input", list, ())))
    items, referred = [], set()
    for item in fields.each("input"):
        if item.get("type", str, "message" if "role" in item else "item_reference") == "item_reference":
            if (item_id := item.require("id", str)) in referred:  # or a small body could make a huge prompt
                raise InvalidRequestError(f"{item.where} refers to {shown(item_id)} a second time")
            referred.add(item_id)
            item.finish()
            item = Fields(find_item(item_id), item.where)
        items.append(item)
    return messages_from_items(items, policy)


def messages_from_items(items: Sequence[Fields], policy: InputPolicy) -> list[dict[str, Any]]:
    """One turn of the assistant's is several items: its reasoning, its text and each of its calls."""
    messages: list[dict[str, Any]] = []

    def assistant(*, follows_text: bool = True) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (last["content"] and not follows_text and "tool_calls" not in last):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        match kind := item.get("type", str, "message"):
            case "message":
                if (role := item.require("role", str)) not in _ROLES:
                    raise InvalidRequestError(f"{item.where}.role is one of {', '.join(_ROLES)}, not {shown(role)}")
                content = _content(item, "content", policy)
                if role == "assistant":
                    assistant(follows_text=False)["content"] += _texts(item, content)
                else:
                    messages.append({"role": role, "content": content})
            case "reasoning":
                # Only its maker can read `encrypted_content`, and a summary is all that some providers show.
                parts = [[part.require("text", str) for part in item.each(name)] for name in ("content", "summary")]
                item.allow("encrypted_content")
                if thoughts := parts[0] or parts[1]:
                    assistant(follows_text=False).setdefault("reasoning_content", []).extend(thoughts)
            case "function_call":
                call = tool_call(*(item.require(name, str) for name in ("call_id", "name", "arguments")))
                assistant().setdefault("tool_calls", []).append(call)
                item.allow("parsed_arguments")
            case "function_call_output":
                call_id = item.require("call_id", str)
                messages.append({"role": "tool", "content": _content(item, "output", policy), "tool_call_id": call_id})
                item.allow("name")
            case _:
                raise UnsupportedError(f"{item.where} has the type {shown(kind)}, which this server does not take")
        item.allow("id", "status", "phase", "caller", "created_by", "provider_data")
        item.finish()
    for message in messages:
        if message["role"] == "assistant":
            message["content"] = "".join(message["content"])
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n\n".join(message["reasoning_content"])
    return messages


def _texts(item: Fields, content: str | list[dict[str, Any]]) -> list[str]:
    if isinstance(content, str):
        return [content]
    if any(part["type"] != "text" for part in content):
        raise UnsupportedError(f"{item.where} is the assistant's, and so cannot hold an image")
    return ["\n".join(part["text"] for part in content if part["text"])]


def _content(item: Fields, name: str, policy: InputPolicy) -> str | list[dict[str, Any]]:
    if isinstance(content := item.require(name, str | list[Any]), str):
        return content
    return [_part(part, policy) for part in item.each(name)]


def _part(fields: Fields, policy: InputPolicy) -> dict[str, Any]:
    kind = fields.require("type", str)
    if kind in ("input_text", "output_text", "text", "refusal"):
        part = {"type": "text", "text": fields.require("refusal" if kind == "refusal" else "text", str)}
    elif kind == "input_image":
        fields.refuse_unless({"file_id": (), "detail": ("auto", "high", "original")})
        part = policy.image_part(fields.require("image_url", str))
    else:
        raise UnsupportedError(f"{fields.where} has the type {shown(kind)}; this server takes text and images")
    fields.allow("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    fields.finish()
    return part
