"""What a server is asked to hold an answer to: the request's own constraint, or a schema for a forced tool call."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from framework import InferRequest, InvalidRequestError
from framework.backend import PreparedRequest, ToolFormat, WrittenCall, enforceable_schema, schema_of

_REGEX_SYNTAX = frozenset(r"\.+*?()|[]{}^$")
_WRAPPER = "tool_calls"


class Constraint(NamedTuple):
    kind: str  # json_schema, regex, choices or grammar
    value: Any


def must_call(source: InferRequest) -> bool:
    return source.tool_choice not in ("auto", "none")


def constraint_of(request: PreparedRequest) -> Constraint | None:
    config, calling = request.config, request.reply.calling
    if not request.reply.constrained:
        return None
    if calling is not None and isinstance(calling.format, _BareCalls):
        tools = {name: enforceable_schema(schema) for name, schema in calling.schemas.items()}
        return Constraint("json_schema", calling.format.schema(tools, calling.parallel))
    schema = schema_of(config)
    given = {
        "json_schema": schema and enforceable_schema(schema),  # the rest is checked in the finished message
        "regex": config.regex,
        "choices": config.choices,
        "grammar": config.grammar,
    }
    return next((Constraint(kind, value) for kind, value in given.items() if value is not None), None)


def callable_functions(source: InferRequest) -> list[dict[str, Any]]:
    """Those that `tool_choice` allows."""
    named = source.tool_choice["function"]["name"] if isinstance(source.tool_choice, dict) else None
    functions = [tool["function"] for tool in source.tools if source.tool_choice != "none"]
    return [each for each in functions if named in (None, each["name"])]


def as_regex(constraint: Constraint) -> str:
    """Escapes no more than it must, since servers' regex engines differ on what else may be."""
    if constraint.kind == "regex":
        return str(constraint.value)
    escaped = ("".join("\\" * (each in _REGEX_SYNTAX) + each for each in text) for text in constraint.value)
    return f"({'|'.join(escaped)})"


def with_bare_calls(request: PreparedRequest, *, needs_properties: bool) -> PreparedRequest:
    """Servers share no language for grammars but JSON schema, so a forced call is written without the model's tags."""
    if (calling := request.reply.calling) is None or not must_call(request.source):
        return request
    reply = dataclasses.replace(
        request.reply, calling=dataclasses.replace(calling, format=_BareCalls(needs_properties))
    )
    if reply.thinking is None:  # so nothing writes a channel's header
        reply = dataclasses.replace(reply, channels=None)
    return dataclasses.replace(request, reply=reply)


class _BareCalls(ToolFormat):
    """The whole answer is one call as a JSON object, or a list of them."""

    name = "bare"
    openers = ("{", "[")

    def __init__(self, needs_properties: bool) -> None:
        self._needs_properties = needs_properties

    def schema(self, tools: Mapping[str, Any], parallel: bool) -> dict[str, Any]:
        """For a server that takes only an object with properties, a list or a union goes inside one."""
        schema = _calls_schema(tools, parallel)
        if not self._needs_properties or "properties" in schema:
            return schema
        definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        outer = {"properties": {_WRAPPER: schema}, "required": [_WRAPPER], "additionalProperties": False}
        return {"type": "object", **outer, **definitions}

    def suits(self, chat_template: str) -> bool:
        return False

    def find_calls(self, text: str) -> Iterator[WrittenCall]:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = {}
        if isinstance(value, dict):
            value = value.get(_WRAPPER, value)
        for call in value if isinstance(value, list) else [value]:
            fields = call if isinstance(call, dict) else {}
            yield WrittenCall(0, len(text), fields.get("name"), fields.get("arguments"))

    def grammar(self, tools: Mapping[str, Any], parallel: bool, embed: Any) -> str:
        return str(embed(self.schema(tools, parallel)))


def _calls_schema(tools: Mapping[str, Any], parallel: bool) -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "enum": [name]},
                "arguments": _RefRewriter(schema, definitions).root(),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name, schema in tools.items()
    ]
    call = calls[0] if len(calls) == 1 else {"anyOf": calls}
    schema = {"type": "array", "items": call, "minItems": 1} if parallel else call
    return {**schema, "$defs": definitions} if definitions else schema


class _RefRewriter:
    """Fits a schema to stand inside another, by moving what its `$ref`s point at to the outer one's `$defs`."""

    def __init__(self, schema: Mapping[str, Any], definitions: dict[str, Any]) -> None:
        self._schema = schema
        self._definitions = definitions
        self._names: dict[str, str] = {}

    def root(self) -> Any:
        return self._moved(self._at("#"))

    def _moved(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._moved(each) for each in value]
        if not isinstance(value, Mapping):
            return value
        moved = {key: self._moved(each) for key, each in value.items()}
        if isinstance(pointer := value.get("$ref"), str):
            if pointer not in self._names:
                self._names[pointer] = name = f"part{len(self._definitions)}"
                self._definitions[name] = None  # taken, while what it names is moved
                self._definitions[name] = self._moved(self._at(pointer))
            moved["$ref"] = f"#/$defs/{self._names[pointer]}"
        return moved

    def _at(self, pointer: str) -> Any:
        if pointer == "#":
            return {key: each for key, each in self._schema.items() if key not in ("$defs", "definitions", "$schema")}
        found: Any = self._schema
        try:
            for step in unquote(pointer).removeprefix("#/").split("/"):
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise InvalidRequestError(f"a tool's $ref, {pointer!r:.80}, names no part of its parameters") from None
        return found
