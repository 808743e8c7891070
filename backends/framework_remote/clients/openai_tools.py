"""Tools and schemas as OpenAI's routes take them."""

from collections.abc import Mapping
from typing import Any

from framework import InferRequest
from framework.backend import arguments_schema
from framework_remote.relay.constraints import must_call

_NOT_STRICT = {"allOf", "oneOf", "not", "if", "patternProperties", "prefixItems"}


def response_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI enforces only a `strict` schema, and refuses to call one strict that has an optional property."""
    strict = schema.get("type") == "object" and _is_strict(schema)
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


def _is_strict(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return not isinstance(value, list) or all(map(_is_strict, value))
    if value.get("type") == "object":
        needs_all = {*value.get("required", ())} == {*value.get("properties", ())}
        if not needs_all or value.get("additionalProperties") is not False:
            return False
    return _NOT_STRICT.isdisjoint(value) and all(map(_is_strict, value.values()))


def tool_fields(source: InferRequest, *, takes_choice: bool, takes_names: bool, needs_strict: bool) -> dict[str, Any]:
    tools, choice = source.tools, source.tool_choice
    if not tools or (choice == "none" and not takes_choice):
        return {}
    parallel = source.parallel_tool_calls
    if needs_strict and must_call(source):
        tools = [_made_strict(tool) for tool in tools]
    if isinstance(choice, dict) and not takes_names:
        named = choice["function"]["name"]
        tools, choice, parallel = [each for each in tools if each["function"]["name"] == named], "required", False
    return {
        "tools": tools,
        **({} if choice == "auto" else {"tool_choice": choice}),
        **({} if parallel else {"parallel_tool_calls": False}),
    }


def _made_strict(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {**tool, "function": {**tool["function"], "parameters": arguments_schema(tool["function"]), "strict": True}}
