"""Constraints and forced calls that any engine which takes them must keep, whatever its model would rather write."""

import json
import re

import jsonschema
import pydantic
from checks import one

from framework import InferRequest

TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}: <tool_call>]{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
)
_UNIT = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
PARAMETERS = {
    "wait": {**_UNIT, "$defs": {"unit": {"enum": ["hours", "days"]}}},
    "walk": {**_UNIT, "$defs": {"unit": {"enum": ["miles"]}}},
}
TOOLS = [{"name": name, "parameters": schema} for name, schema in PARAMETERS.items()]
CHOICES = ["a.b (c)", 'caf\u00e9 "\\"', "x|y\nz"]


class Verdict(pydantic.BaseModel):
    sure: bool
    stars: int = pydantic.Field(ge=1, le=5)


def asking(**fields):
    return InferRequest([{"role": "user", "content": "Hi"}], tools=TOOLS, **fields)


def _answers(engine, request="Hi", **config):
    choices = one(engine, request, n=3, temperature=1, max_tokens=120, **config).choices
    assert {choice.finish_reason for choice in choices} <= {"stop", "tool_calls"}
    return [choice.message for choice in choices]


def json_schema(engine, **config):
    assert all(isinstance(message.parsed, Verdict) for message in _answers(engine, json_schema=Verdict, **config))


def regex(engine, **config):
    pattern = r"[0-9]{2,4}-(up|down)"
    assert all(re.fullmatch(pattern, message.content) for message in _answers(engine, regex=pattern, **config))


def choices(engine, **config):
    for text in CHOICES:
        assert one(engine, "Hi", choices=[text], max_tokens=40, **config).text == text
    assert {message.content for message in _answers(engine, choices=CHOICES, **config)} <= set(CHOICES)


def grammar(engine, **config):
    gbnf = 'root ::= "<" digit digit ">"\ndigit ::= [0-9]'
    assert all(re.fullmatch(r"<\d\d>", message.content) for message in _answers(engine, grammar=gbnf, **config))


def tool_choice(engine, **config):
    for choice, names in (("walk", {"walk"}), ("required", set(PARAMETERS))):
        for message in _answers(engine, asking(tool_choice=choice, parallel_tool_calls=False), **config):
            (call,) = message.tool_calls
            assert call.function.name in names and not message.content and call.id
            jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])


CASES = {case.__name__: case for case in (json_schema, regex, choices, grammar, tool_choice)}
