"""What every API's body may hold besides its own fields: the contract's, by their own names, and vLLM's."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.bodies.constraints import refuse_outside_references, with_constraint
from framework.bodies.fields import Fields, shown
from framework.contract.errors import InvalidRequestError, UnsupportedError, unknown_name
from framework.contract.tool_definitions import MAX_TOOLS

# Listed, not derived, so that a new field of RequestConfig is never open to clients by accident.
_CONFIG_FIELDS = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "logit_bias", "seed", "n"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs_mode", "return_sampling_mask"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("prompt_logprobs", "prompt_logprobs_start", "return_hidden_states", "thinking_token_budget", "split_reasoning"),
    *("json_schema", "regex", "choices", "grammar", "structured_outputs_regex"),
    *("num_beams", "length_penalty", "best_of"),
)
_HARMLESS = (
    *("user", "metadata", "safety_identifier", "service_tier", "store", "priority", "prediction", "keep_alive"),
    *("prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"),
    *("spaces_between_special_tokens", "timings_per_token", "return_progress", "usage"),
)
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "web_search_options", "moderation", "function_call"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids", "logprob_token_ids"), ()),
    **dict.fromkeys(("functions", "bad_words", "logits_processors"), ([],)),
    "use_beam_search": (False,),
    "include_reasoning": (True,),
    "extra_body": ({},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


class Arguments(NamedTuple):
    """What a body gives, as keyword arguments."""

    request: dict[str, Any]  # of InferRequest
    config: dict[str, Any]  # of RequestConfig


@dataclass(frozen=True)
class InputPolicy:
    """What a server allows in a conversation. The defaults are for the user's own files."""

    read_image: Callable[[Any], Any] = lambda source: source
    max_messages: int | None = None

    def check_length(self, count: int) -> None:
        if self.max_messages is not None and count > self.max_messages:
            raise InvalidRequestError(f"the conversation has {count} messages, and at most {self.max_messages} fit")

    def image_part(self, source: Any) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": self.read_image(source)}}

    def read_images(self, value: Any) -> list[Any]:
        """Takes none, one or a list."""
        return [self.read_image(each) for each in (value if isinstance(value, list) else [value] if value else [])]


def read_config(fields: Fields) -> dict[str, Any]:
    """All but the logprobs, which each API asks for in its own way."""
    fields.allow(*_HARMLESS)
    fields.refuse_unless(_REFUSED)
    return with_constraint(fields.pick(_CONFIG_FIELDS), fields)


def read_cache_salt(fields: Fields) -> dict[str, str]:
    """Either field keeps a client's cache apart, so with both, requests share only where both agree."""
    salt, key = fields.get("cache_salt", str), fields.get("prompt_cache_key", str)
    if key:  # a key is often easy to guess, so it never stands for the salt of the same text
        salt = hashlib.sha256(json.dumps([salt or None, key]).encode()).hexdigest()
    return {"cache_salt": salt} if salt else {}


def read_template_options(fields: Fields) -> dict[str, Any]:
    options = fields.pick(("reasoning_effort",))
    if (continues := fields.get("continue_final_message", bool)) is not None:
        options["continue_final_message"] = continues
    if fields.get("add_generation_prompt", bool, not continues) == bool(continues):
        raise UnsupportedError("add_generation_prompt can only be the opposite of continue_final_message")
    if variables := fields.get("chat_template_kwargs", dict):
        # A server behind this one may pass these on as arguments, and so run the client's template.
        for name in sorted({"chat_template", "tokenize"} & variables.keys()):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {name!r}")
        options["chat_template_kwargs"] = variables
    fields.refuse_unless({"add_special_tokens": (False,), "chat_template": (), "documents": ([],)})
    return options | read_cache_salt(fields)


def read_tools(fields: Fields, read_tool: Callable[[Fields], dict[str, Any]]) -> list[dict[str, Any]]:
    if (count := len(fields.get("tools", list, ()))) > MAX_TOOLS:
        raise InvalidRequestError(f"tools: a request may have {MAX_TOOLS}, not {count}")
    tools = [read_tool(tool) for tool in fields.each("tools")]
    refuse_outside_references(tools)
    return tools


def require_function(tool: Fields, own_type: str) -> None:
    if (kind := tool.get("type", str, own_type)) != own_type:
        raise UnsupportedError(f"{tool.where} has the type {shown(kind)}; this server has only {own_type} tools")


def function_tool(tool: Fields, schema_field: str) -> dict[str, Any]:
    """In the shape and order of a chat's tool, so that every API gives the model the same prompt."""
    function = {
        "name": tool.require("name", str),
        "description": tool.get("description", str),
        "parameters": tool.get(schema_field, dict),
        "strict": tool.get("strict", bool),
    }
    tool.refuse_unless({"defer_loading": (False,), "allowed_callers": (["direct"],)})
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}


def only_allowed(tools: list[dict[str, Any]], allowed: Fields) -> dict[str, Any]:
    """OpenAI's `allowed_tools` choice. The model is shown only those."""
    by_name = {tool.get("function", tool).get("name"): tool for tool in tools}
    named = [each.inner("function") if "function" in each else each for each in allowed.each("tools")]
    names = dict.fromkeys(each.require("name", str) for each in named)
    for name in sorted(names.keys() - by_name.keys()):
        raise InvalidRequestError(f"tool_choice has an {unknown_name('tool', name[:200], map(str, by_name))}")
    mode = allowed.get("mode", str, "auto")
    allowed.finish()
    return {"tools": [by_name[name] for name in names], "tool_choice": mode}


def tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
