"""Words a request's constraint and tool calls as one llguidance grammar."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from framework.contract.errors import InvalidRequestError, one_line
from framework.contract.requests import CONSTRAINTS, MAX_GRAMMAR_LENGTH, InferRequest, RequestConfig
from framework.pipeline.constraints.schemas import for_llguidance, schema_of
from framework.pipeline.output.message_reader import Reply

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def constraint_name(config: RequestConfig) -> str | None:
    return next((name for name in CONSTRAINTS if getattr(config, name) is not None), None)


def must_call(request: InferRequest) -> bool:
    return request.tool_choice not in ("auto", "none")


def whole_grammar(
    request: InferRequest, config: RequestConfig, reply: Reply, special_id: Callable[[str], int | None]
) -> str:
    parts: list[dict[str, Any]] = []

    def refer(part: dict[str, Any]) -> str:
        if part not in parts:
            parts.append(part)
        return f"@part{parts.index(part)}"

    def embed(value: Any) -> str:
        if not isinstance(value, str):
            return refer({"json_schema": for_llguidance(value)})
        return _literal(value) if (token := special_id(value)) is None else f"<[{token}]>"

    answers = [] if must_call(request) else [refer(_answer(config))]
    if reply.calling is not None:
        functions = [tool["function"] for tool in request.tools]
        tools = {each["name"]: arguments_schema(each) for each in functions if each["name"] in reply.calling.names}
        answers.append(reply.calling.format.grammar(tools, reply.calling.parallel, embed))
    space = '" "? ' if reply.spaced else ""
    named = [{"name": f"part{index}", **part} for index, part in enumerate(parts)]
    return _as_json({"grammars": [{"lark_grammar": f"start: {space}answer\nanswer: {' | '.join(answers)}"}, *named]})


def _answer(config: RequestConfig) -> dict[str, Any]:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if (schema := schema_of(config)) is not None:
        return {"json_schema": for_llguidance(schema)}
    try:
        if config.regex is not None:
            if (len(config.regex) - len(config.regex.rstrip("\\"))) % 2:
                raise ValueError("it ends in a lone backslash")
            return {"lark_grammar": f"start: /{regex_to_lark(config.regex, 'd')}/"}
        if config.choices is not None:
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, config.choices))}"}
        grammar = config.grammar or ""
        return {"lark_grammar": gbnf_to_lark(grammar) if _GBNF_RULE.search(grammar) else grammar}
    except Exception as error:  # the GBNF reader raises several kinds
        raise InvalidRequestError(f"{constraint_name(config)} cannot be read: {one_line(error)}") from None


def arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but those that it lists, unless it says so."""
    schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
    lists_all = "properties" in schema and not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"} & schema.keys()
    return {"additionalProperties": False, **schema} if lists_all else schema


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _as_json(grammar: Any) -> str:
    try:
        text = json.dumps(grammar, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the constraint is not JSON or Unicode: {one_line(error)}") from None
    if size > 2 * MAX_GRAMMAR_LENGTH:
        raise InvalidRequestError(f"the constraint has {size} bytes; the limit is {2 * MAX_GRAMMAR_LENGTH}")
    return text
