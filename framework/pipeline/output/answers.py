"""A finished answer as an object, checked against all of its schema or class."""

import json
from typing import Any, NamedTuple

from framework.contract.errors import one_line
from framework.contract.requests import RequestConfig
from framework.contract.responses import FinishReason
from framework.pipeline.schemas.classes import schema_of
from framework.pipeline.schemas.validation import schema_problem


class ParsedAnswer(NamedTuple):
    parsed: Any
    parse_error: str | None
    finish_reason: FinishReason
    stop_reason: str | int | None


def parse_answer(config: RequestConfig, content: str, stop_reason: str | int | None) -> ParsedAnswer:
    """For a choice under `json_schema` that would end with `stop`. An answer that does not fit ends otherwise."""
    if stop_reason is not None:
        return ParsedAnswer(None, f"the stop {stop_reason!r} cut the answer", "stop", stop_reason)
    try:
        value = json.loads(content)
        if problem := schema_problem(value, schema_of(config) or {}):
            raise ValueError(problem)
        if isinstance(config.json_schema, type):
            value = config.json_schema.model_validate_json(content)
    except Exception as error:  # a class's validators may raise anything
        return ParsedAnswer(None, one_line(error), "content_filter", "json_schema")
    return ParsedAnswer(value, None, "stop", None)
