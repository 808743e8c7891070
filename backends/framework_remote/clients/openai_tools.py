"""Tools and constraints on OpenAI's routes, where the server has the template and reads the calls itself."""

import contextlib
import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from framework import EngineError, InferRequest
from framework.backend import arguments_schema, merge_delta
from framework_remote.relay.constraints import callable_functions, must_call
from framework_remote.relay.types import OutputDelta
from framework_remote.relay.validation import schema_problem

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


async def with_whole_calls(deltas: AsyncGenerator[OutputDelta], source: InferRequest) -> AsyncGenerator[OutputDelta]:
    """Calls are held to the end, as on every backend, since only a whole call shows whether it is one."""
    held: dict[str, Any] = {}
    ending = None
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            merge_delta(held, {"tool_calls": delta.fields.get("tool_calls")})
            delta.fields = {name: value for name, value in delta.fields.items() if name != "tool_calls"}
            if delta.finish:  # the usage may still follow
                ending, delta.finish = OutputDelta(finish=delta.finish, stop_reason=delta.stop_reason), None
            yield delta
    if ending is not None:
        yield _with_calls(ending, held.get("tool_calls", []), source)


def _with_calls(ending: OutputDelta, written: list[Any], source: InferRequest) -> OutputDelta:
    schemas = {function["name"]: function.get("parameters") or {} for function in callable_functions(source)}
    calls, fields = [], dict[str, Any]()
    for call in written:
        name, text = call["function"].get("name"), call["function"].get("arguments") or ""
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        text = text or ("" if ending.finish == "length" else "{}")
        if name not in schemas or (arguments := _as_object(text)) is None:
            ending.text += f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {text}}}'
            fields["malformed_tool_call"] = True
        elif must_call(source) and (problem := schema_problem(arguments, schemas[name])):
            raise EngineError(f"the server did not enforce tool_choice: in the arguments of {name}, {problem}")
        else:
            own = {key: value for key, value in call.items() if key != "index"}
            calls.append({**own, "function": {"name": name, "arguments": text}})
    if ending.finish in ("stop", "tool_calls"):
        if must_call(source) and not calls:
            raise EngineError("the server did not enforce tool_choice: its answer has no such call")
        ending.finish = "tool_calls" if calls else "stop"
    if calls:
        parallel = source.parallel_tool_calls and not isinstance(source.tool_choice, dict)
        fields["tool_calls"] = calls if parallel else calls[:1]
    ending.fields = fields
    return ending


def _as_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
