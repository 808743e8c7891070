"""The bodies of OpenAI's /v1/chat/completions and /v1/completions."""

from typing import Annotated, Any

from pydantic import Field

from framework.bodies.common import (
    Arguments,
    InputPolicy,
    only_allowed,
    read_cache_salt,
    read_config,
    read_template_options,
    read_tools,
    require_function,
)
from framework.bodies.fields import Fields, set_once, shown
from framework.contract.errors import UnsupportedError

_KEPT = {
    "name": str,
    "tool_calls": Annotated[list[dict[str, Any]], Field(fail_fast=True)],
    "tool_call_id": str,
    "reasoning_content": str,
}
# A client may send back a message just as it got it, from this server or another, or as its own history holds it.
_HARMLESS_IN_MESSAGES = (
    *("annotations", "parsed", "malformed_tool_call", "parse_error", "provider_specific_fields", "extra_content"),
    *("reasoning_details", "thinking_blocks", "id", "index", "status", "timestamp", "created_at", "createdAt"),
    *("cache_control", "metadata"),
)
_Count = Annotated[int, Field(ge=0)]


def read_chat(fields: Fields, policy: InputPolicy) -> Arguments:
    config = _read_sampling(fields) | fields.pick(("logprobs", "top_logprobs"))
    fields.refuse_unless({"echo": (False,)})
    return Arguments(read_conversation(fields, policy), config)


def read_completion(fields: Fields) -> Arguments:
    """All but `prompt` and `echo`, since a list of prompts is several requests."""
    config = _read_sampling(fields)
    if (top := fields.get("logprobs", _Count)) is not None:
        config |= {"logprobs": True, "top_logprobs": top}
    fields.refuse_unless({"suffix": ("",)})
    return Arguments(read_cache_salt(fields), config)


def _read_sampling(fields: Fields) -> dict[str, Any]:
    config = read_config(fields)
    set_once(config, "max_tokens", fields.get("max_completion_tokens"), "max_completion_tokens")
    return config


def read_conversation(fields: Fields, policy: InputPolicy) -> dict[str, Any]:
    """InferRequest's arguments. A client's messages are rebuilt from known parts, so that nothing slips through."""
    policy.check_length(len(fields.require("messages", list)))
    request = read_template_options(fields) | fields.pick(("tool_choice", "parallel_tool_calls"))
    if not fields.trusted or fields.inner("reasoning").values.keys() <= {"effort"}:
        reasoning = fields.inner("reasoning")  # OpenRouter's
        set_once(request, "reasoning_effort", reasoning.get("effort", str), "reasoning.effort")
        reasoning.finish()
    else:
        request["reasoning"] = fields.get("reasoning")
    fields.refuse_unless({"audios": ([],), "videos": ([],), "objects": ({},)})  # ms-swift's
    if tools := read_tools(fields, _tool):
        request["tools"] = tools
    if isinstance(choice := request.get("tool_choice"), dict) and choice.get("type") == "allowed_tools":
        request |= only_allowed(tools, fields.inner("tool_choice").inner("allowed_tools"))
    request["messages"] = [_message(message, policy) for message in fields.each("messages", trusted=fields.trusted)]
    if images := policy.read_images(fields.get("images")):
        request["images"] = images
    return request


def _tool(tool: Fields) -> dict[str, Any]:
    require_function(tool, "function")
    (tool.inner("function") if "function" in tool else tool).require("name", str)
    return {name: value for name, value in tool.values.items() if name != "cache_control"}


def _message(fields: Fields, policy: InputPolicy) -> dict[str, Any]:
    role, content = fields.require("role", str), fields.get("content", str | list[Any])
    if isinstance(content, list) and not fields.trusted:
        content = [_part(part, policy) for part in fields.each("content")]
    kept = {name: fields.get(name, kind) for name, kind in _KEPT.items()}
    kept["reasoning_content"] = fields.get("reasoning", str, kept["reasoning_content"])  # vLLM's name
    if role == "assistant" and not content:
        content = fields.get("refusal", str) or content
    else:
        fields.refuse_unless({"refusal": ("",)})
    fields.allow(*_HARMLESS_IN_MESSAGES)
    fields.refuse_unless({"audio": (), "function_call": (), "images": ([],)})
    return {
        "role": role,
        "content": content,
        **{name: value for name, value in kept.items() if value},
    } | fields.finish()


def _part(fields: Fields, policy: InputPolicy) -> dict[str, Any]:
    kind = fields.require("type", str)
    if kind in ("text", "refusal"):
        part = {"type": "text", "text": fields.require(kind, str)}
    elif kind == "image" and kind not in fields:
        part = {"type": "image"}  # the place of one of the request's `images`
    elif kind in ("image_url", "image"):
        if isinstance(source := fields.require(kind), dict):
            inner = fields.inner(kind)
            source = inner.require("url")
            inner.refuse_unless({"detail": ("auto", "high", "original")})
            inner.finish()
        part = policy.image_part(source)
    else:
        raise UnsupportedError(f"a message's parts are text and image_url, not {shown(kind)}")
    fields.allow("cache_control", "prompt_cache_breakpoint", "annotations")
    fields.finish()
    return part
