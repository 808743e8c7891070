"""A request's constraint and tool calls as one llguidance grammar."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from framework.contract.errors import InvalidRequestError, UnsupportedError, one_line
from framework.contract.requests import CONSTRAINTS, InferRequest, RequestConfig
from framework.pipeline.constraints.calls import CallGrammar
from framework.pipeline.constraints.lark import LarkBuilder, literal
from framework.pipeline.output.message_reader import Reply
from framework.pipeline.schemas.classes import schema_of
from framework.pipeline.schemas.enforceable import for_llguidance
from framework.pipeline.tools.calls import Calling
from framework.pipeline.tools.layouts import CallLayout

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def constraint_name(config: RequestConfig) -> str | None:
    return next((name for name in CONSTRAINTS if getattr(config, name) is not None), None)


def must_call(request: InferRequest) -> bool:
    return request.tool_choice not in ("auto", "none")


def whole_grammar(
    request: InferRequest, config: RequestConfig, reply: Reply, special_id: Callable[[str], int | None]
) -> str:
    """What follows any thinking. For a reply that is not `constrained`, it holds only the calls of strict tools."""
    lark, calling = LarkBuilder(special_id, request.cache_salt), reply.calling
    if not reply.constrained and calling is not None and isinstance(calling.format, CallLayout):
        return lark.grammar(CallGrammar(lark, calling.format, calling).among_text(reply.channels))
    # A grammar that names special tokens writes its own headers.
    channels = reply.channels if reply.thinking and "<[" not in (config.grammar or "") else None
    header = lark.markup(channels.answer) if channels else ""
    answers = [] if must_call(request) else [f"{header} {lark.part(_answer(config))}"]
    if calling is not None:
        answers.append(_calls(lark, calling, beside_json=config.json_schema is not None))
    space = '" "? ' if reply.spaced else ""
    return lark.grammar(
        f"{space}{lark.rule(' | '.join(answers))} {lark.optional(channels.last_end if channels else '')}"
    )


def _calls(lark: LarkBuilder, calling: Calling, *, beside_json: bool) -> str:
    if calling.format is None:
        raise UnsupportedError(
            "no grammar is known for this model's tool calls, so none can be forced; tool_format can name a format"
        )
    if isinstance(calling.format, CallLayout):
        return CallGrammar(lark, calling.format, calling).forced(beside_json=beside_json)
    return calling.format.grammar(calling.schemas, calling.parallel, lark.embed)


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
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, config.choices))}"}
        grammar = config.grammar or ""
        return {"lark_grammar": gbnf_to_lark(grammar) if _GBNF_RULE.search(grammar) else grammar}
    except Exception as error:  # the GBNF reader raises several kinds
        raise InvalidRequestError(f"{constraint_name(config)} cannot be read: {one_line(error)}") from None


def arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but those that it lists, unless it says so."""
    schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
    lists_all = "properties" in schema and not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"} & schema.keys()
    return {"additionalProperties": False, **schema} if lists_all else schema
