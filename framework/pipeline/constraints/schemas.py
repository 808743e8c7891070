"""Readies a JSON schema for llguidance, refusing what it would get wrong without a word."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from framework.contract.errors import InvalidRequestError, one_line
from framework.contract.requests import RequestConfig

MAX_NESTING = 100
_EXACT = 2**53  # llguidance holds numbers as doubles

# One way to space JSON bounds the whitespace, and leaves the most to jump over.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_HOLD_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "additionalItems", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ENFORCED = (
    *(*_LOWER, *_UPPER, *_HOLD_NAMED, *_HOLD_SCHEMAS, "type", "enum", "const", "required", "pattern", "format", "$ref"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "multipleOf"),
)
_LOWER_CASED = {keyword.lower(): keyword for keyword in _ENFORCED}
_LOOK_ALIKE = ("minContains", "maxContains", "propertyNames", "unevaluatedProperties", "propertyOrdering")


def schema_of(config: RequestConfig) -> dict[str, Any] | None:
    """`json_schema` as a dict. A class gets no properties but its own, unless it allows them."""
    if not isinstance(given := config.json_schema, type):
        # OpenAI's response_format, or its inner part, around the schema.
        for key, beside in (("json_schema", {"type"}), ("schema", {"type", "name", "description", "strict"})):
            if given and isinstance(given.get(key), dict) and given.keys() <= {key, *beside}:
                given = given[key]
        return given
    try:
        schema = given.model_json_schema()
    except Exception as error:
        raise InvalidRequestError(f"json_schema has no JSON schema: {one_line(error)}") from None
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def for_llguidance(schema: Mapping[str, Any]) -> dict[str, Any]:
    for depth, _ in enumerate(_levels(schema)):
        if depth >= MAX_NESTING:
            raise InvalidRequestError(f"a JSON schema may nest at most {MAX_NESTING} deep")
    own = schema.get("x-guidance")
    own = own if isinstance(own, Mapping) else {}
    spaces_itself = any(str(name).startswith("whitespace_") for name in own)
    return {**_checked(schema), "x-guidance": {**({} if spaces_itself else _STYLE), **own}}


def _levels(value: Any) -> Iterator[list[Any]]:
    level = [value]
    while level:
        yield level
        containers = {id(each): each for each in level if isinstance(each, Mapping | list | tuple)}.values()
        level = [inner for each in containers for inner in (each.values() if isinstance(each, Mapping) else each)]


def _checked(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return [_checked(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {keyword: _checked_value(keyword, value) for keyword, value in schema.items()}


def _checked_value(keyword: str, value: Any) -> Any:
    if keyword in _HOLD_NAMED and isinstance(value, Mapping):
        return {name: _checked(each) for name, each in value.items()}
    if keyword in _HOLD_SCHEMAS:
        return _checked(value)
    if keyword in (*_LOWER, *_UPPER) and _is_huge(value) and (value > 0) == (keyword in _UPPER):
        return _EXACT if value > 0 else -_EXACT  # narrower, so every answer still fits
    is_literal = keyword in ("const", "enum", "multipleOf", *_LOWER, *_UPPER)
    if is_literal and any(_is_huge(each) for level in _levels(value) for each in level):
        raise InvalidRequestError(f"{keyword} cannot be enforced with a number beyond 2**53; make it a string")
    # Any other unknown keyword is an annotation, as the standard says.
    is_unknown = keyword not in (*_ENFORCED, *_LOOK_ALIKE) and not str(keyword).startswith("x-")
    if is_unknown and (near := difflib.get_close_matches(str(keyword).lower(), _LOWER_CASED, 1, cutoff=0.88)):
        raise InvalidRequestError(
            f"a JSON schema has no keyword {keyword!r:.60}; did you mean {_LOWER_CASED[near[0]]!r}?"
        )
    return value


def _is_huge(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > _EXACT
