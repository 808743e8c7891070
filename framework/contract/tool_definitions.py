"""Tools as a request describes them, in OpenAI's shape."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from framework.contract.errors import one_line, unknown_name

MAX_TOOLS = 256
_MODES = ("auto", "none", "required")


def _tool(value: Any) -> dict[str, Any]:
    """Takes OpenAI's shape, its inner part alone, or a function with type hints and a Google-style docstring."""
    if callable(value):
        from transformers.utils import get_json_schema

        try:
            value = get_json_schema(value)
        except Exception as error:
            raise ValueError(f"cannot describe {value!r:.60} as a tool: {one_line(error)}") from None
    if isinstance(value, Mapping) and "function" not in value and "name" in value:
        value = {"type": "function", "function": {name: part for name, part in value.items() if name != "type"}}
    function = value.get("function") if isinstance(value, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise ValueError(f"a tool is a dict with a function that has a name, not {value!r:.60}")
    value = _with_fields_in_place(value)
    function = value["function"]
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise ValueError(f"the parameters of {function['name']!r} must be a JSON schema")
    try:
        return dict(json.loads(json.dumps({"type": "function", **value}, allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the tool {function['name']!r} is not JSON: {one_line(error)}") from None


def _with_fields_in_place(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Anthropic and MCP name the schema otherwise, and `strict` is often put beside the function."""
    outer, function = dict(tool), dict(tool["function"])
    for name in ("input_schema", "inputSchema"):
        if name in function and not function.get("parameters"):
            function["parameters"] = function.pop(name)
    if outer.get("strict") and function.get("strict") is None:
        function["strict"] = outer.pop("strict")
    return outer | {"function": function}


def _tool_choice(value: Any) -> Any:
    if isinstance(value, str):
        return value if value in _MODES else {"type": "function", "function": {"name": value}}
    function = value.get("function") if isinstance(value, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f"it is auto, none, required or a tool's name, not {value!r:.60}")
    return {"type": "function", "function": {"name": function["name"]}}


Tool: TypeAlias = Annotated[dict[str, Any], BeforeValidator(_tool)]
ToolChoice: TypeAlias = Annotated[str | dict[str, Any], BeforeValidator(_tool_choice)]


def check_tool_choice(choice: ToolChoice, tools: Sequence[Tool]) -> None:
    names = [tool["function"]["name"] for tool in tools]
    if len(set(names)) < len(names):
        raise ValueError(f"two tools are named {next(name for name in names if names.count(name) > 1)!r}")
    if choice == "required" and not tools:
        raise ValueError("tool_choice is required, but there are no tools")
    if isinstance(choice, dict) and choice["function"]["name"] not in names:
        raise ValueError(f"tool_choice has an {unknown_name('tool', choice['function']['name'], names)}")


def with_arguments_as(kind: type, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The arguments of a message's calls as `dict`s, which templates want, or as JSON `str`s, which servers do."""
    if not isinstance(calls := message.get("tool_calls"), list | tuple):
        return message
    return {**message, "tool_calls": [_converted(kind, call) for call in calls]}


def _converted(kind: type, call: Any) -> Any:
    call = call.model_dump(exclude_none=True) if hasattr(call, "model_dump") else call
    if not (isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping)):
        return call
    arguments = function.get("arguments") or {}
    if kind is str and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif kind is dict and isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a model's broken call is shown to it as it was
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}
