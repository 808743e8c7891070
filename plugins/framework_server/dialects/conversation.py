"""A chat request's messages, tools and images. Messages are rebuilt from known parts, so that nothing slips through."""

from typing import Any

from framework import InferRequest, InvalidRequestError, UnsupportedError
from framework_server.bodies import Fields, shown
from framework_server.dialects.constraints import refuse_outside_references
from framework_server.images import ImageReader
from framework_server.model import ServedModel

_KEPT = {"name": str, "tool_calls": list[dict[str, Any]], "tool_call_id": str, "reasoning_content": str}


def read_conversation(fields: Fields, model: ServedModel, **more: Any) -> InferRequest:
    images = ImageReader(model.options)
    given = enumerate(fields.require("messages", list))
    messages = [_message(Fields(message, f"messages.{index}"), images) for index, message in given]
    continues = fields.get("continue_final_message", bool, False)
    if fields.get("add_generation_prompt", bool, not continues) == continues:
        raise UnsupportedError("add_generation_prompt can only be the opposite of continue_final_message")
    variables = fields.get("chat_template_kwargs", dict, {})
    # A server behind this one may pass these on as arguments, and so run the client's template.
    for name in sorted({"chat_template", "tokenize"} & variables.keys()):
        raise InvalidRequestError(f"chat_template_kwargs cannot set {name!r}")
    fields.refuse_unless({"add_special_tokens": (False,), "chat_template": (), "documents": ([],)})
    fields.refuse_unless({"audios": ([],), "videos": ([],), "objects": ({},)})  # ms-swift's
    refuse_outside_references(fields.get("tools"))
    return InferRequest(
        messages,
        images=images.read_all(fields.get("images")),
        continue_final_message=continues,
        chat_template_kwargs=variables,
        **fields.pick(("tools", "tool_choice", "parallel_tool_calls")),
        **more,
    )


def _message(fields: Fields, images: ImageReader) -> dict[str, Any]:
    role, content = fields.require("role", str), fields.get("content", str | list[Any])
    if isinstance(content, list):
        content = [_part(Fields(part, f"{fields.where}.content.{at}"), images) for at, part in enumerate(content)]
    kept = {name: fields.get(name, kind) for name, kind in _KEPT.items()}
    kept["reasoning_content"] = fields.get("reasoning", str, kept["reasoning_content"])  # vLLM's name
    # A client may send back a message just as it got it.
    fields.allow("annotations", "parsed", "malformed_tool_call", "parse_error")
    fields.refuse_unless({"refusal": (), "audio": (), "function_call": ()})
    fields.finish()
    role = "system" if role == "developer" else role  # OpenAI's new name for it, which templates do not know
    return {"role": role, "content": content, **{name: value for name, value in kept.items() if value}}


def _part(fields: Fields, images: ImageReader) -> dict[str, Any]:
    kind = fields.require("type", str)
    if kind == "text":
        part = {"type": "text", "text": fields.require("text", str)}
    elif kind == "image" and kind not in fields:
        part = {"type": "image"}  # the place of one of the request's `images`
    elif kind in ("image_url", "image"):
        if isinstance(source := fields.require(kind), dict):
            inner = fields.inner(kind)
            source = inner.require("url")
            inner.refuse_unless({"detail": ("auto", "high")})
            inner.finish()
        part = {"type": "image_url", "image_url": {"url": images.read(source)}}
    else:
        raise UnsupportedError(f"a message's parts are text and image_url, not {shown(kind)}")
    fields.allow("cache_control", "prompt_cache_breakpoint")
    fields.finish()
    return part
