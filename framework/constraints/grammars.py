"""Words a request's constraint, tool calls and thinking as one llguidance grammar."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from framework.errors import InvalidRequestError, one_line
from framework.message_reader import Reply
from framework.requests import CONSTRAINTS, MAX_GRAMMAR_LENGTH, InferRequest, RequestConfig

MAX_NESTING = 100

# One way to space JSON bounds the whitespace, and leaves the most to jump over.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def constraint_name(config: RequestConfig) -> str | None:
    return next((name for name in CONSTRAINTS if getattr(config, name) is not None), None)


def must_call(request: InferRequest) -> bool:
    return request.tool_choice not in ("auto", "none")


def schema_of(config: RequestConfig) -> dict[str, Any] | None:
    """`json_schema` as a dict. A class gets no properties but its own, unless it allows them."""
    if not isinstance(config.json_schema, type):
        return config.json_schema
    try:
        schema = config.json_schema.model_json_schema()
    except Exception as error:
        raise InvalidRequestError(f"json_schema has no JSON schema: {one_line(error)}") from None
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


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
            return refer({"json_schema": _styled(value)})
        return _literal(value) if (token := special_id(value)) is None else f"<[{token}]>"

    answers = [] if must_call(request) else [refer(_answer(config))]
    if reply.calling is not None:
        functions = [tool["function"] for tool in request.tools]
        tools = {each["name"]: _arguments(each) for each in functions if each["name"] in reply.calling.names}
        answers.append(reply.calling.format.grammar(tools, reply.calling.parallel, embed))
    rules = ["start: answer", f"answer: {' | '.join(answers)}"]
    if (thinking := reply.thinking) is not None:
        opener, closer, gap = thinking.tags
        after = embed(gap) if gap else ""
        rules[0] = (
            f"start: thought {after} answer" if thinking.opened else f"start: ({embed(opener)} thought {after})? answer"
        )
        is_special = special_id(closer) is not None
        rules.append(f"thought{'' if is_special else '[lazy]'}: /(?s:.*)/ {embed(closer)}")
    named = [{"name": f"part{index}", **part} for index, part in enumerate(parts)]
    return _as_json({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})


def _answer(config: RequestConfig) -> dict[str, Any]:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if (schema := schema_of(config)) is not None:
        return {"json_schema": _styled(schema)}
    try:
        if config.regex is not None:
            return {"lark_grammar": f"start: /{regex_to_lark(config.regex, 'd')}/"}
        if config.choices is not None:
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, config.choices))}"}
        return {"lark_grammar": any_to_lark(config.grammar or "")}
    except Exception as error:  # the GBNF reader raises several kinds
        raise InvalidRequestError(f"{constraint_name(config)} cannot be read: {one_line(error)}") from None


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but those that it lists, unless it says so."""
    schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
    lists_all = "properties" in schema and not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"} & schema.keys()
    return {"additionalProperties": False, **schema} if lists_all else schema


def _styled(schema: Mapping[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    depth = 0
    while level:
        if (depth := depth + 1) > MAX_NESTING:
            raise InvalidRequestError(f"a JSON schema may nest at most {MAX_NESTING} deep")
        inner = (each for value in level for each in (value.values() if isinstance(value, Mapping) else value))
        level = list({id(each): each for each in inner if isinstance(each, Mapping | list | tuple)}.values())
    return {"x-guidance": _JSON_STYLE, **schema}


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
