"""The part of a JSON schema that a grammar can hold. What llguidance would get wrong without a word is refused."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from framework.contract.errors import InvalidRequestError, one_line
from framework.contract.requests import MAX_GRAMMAR_LENGTH
from framework.pipeline.schemas import patterns
from framework.pipeline.schemas.references import Schema, is_local, target_of

MAX_NESTING = 100
_EXACT = 2**53  # llguidance holds numbers as doubles
_MOST_SPELLINGS = 1000  # unknown keywords that are compared with the known ones

# One way to space JSON bounds the whitespace, and leaves the most to jump over.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_HOLD_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("allOf", "anyOf", "oneOf")
_HOLD_SCHEMAS = ("items", "additionalItems", "prefixItems", "additionalProperties", *_UNIONS)
_ENFORCED = (
    *(*_LOWER, *_UPPER, *_HOLD_NAMED, *_HOLD_SCHEMAS, "type", "enum", "const", "required", "pattern", "format", "$ref"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "multipleOf"),
)
_CHECKED_AFTERWARDS = (
    *("uniqueItems", "not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)
_KNOWN = frozenset({*_ENFORCED, *_CHECKED_AFTERWARDS, "unevaluatedProperties", "propertyOrdering"})
_REWRITTEN = frozenset({"anyOf", "oneOf", "additionalProperties", *_CHECKED_AFTERWARDS})  # what these hold may move
_LOWER_CASED = {keyword.lower(): keyword for keyword in (*_ENFORCED, "uniqueItems")}


def enforceable_schema(schema: Schema) -> dict[str, Any]:
    """Without the keywords that no grammar can hold. `schema_problem` checks those in the finished answer."""
    as_json(schema)
    for depth, _ in enumerate(_levels(schema)):
        if depth >= MAX_NESTING:
            raise InvalidRequestError(f"a JSON schema may nest at most {MAX_NESTING} deep")
    rewriter = _Rewriter(schema)
    if (held := rewriter.rewrite(schema)) is False:
        raise InvalidRequestError("no answer fits this JSON schema")
    if moved := rewriter.moved_targets():
        own = held.get("$defs")
        held["$defs"] = (own if isinstance(own, dict) else {}) | moved
    return dict(held)


def for_llguidance(schema: Schema) -> dict[str, Any]:
    own = schema.get("x-guidance")
    own = own if isinstance(own, Mapping) else {}
    spaces_itself = any(str(name).startswith("whitespace_") for name in own)
    held = _with_plain_keys(enforceable_schema(schema))
    return {**held, "x-guidance": {**({} if spaces_itself else _STYLE), **own}}


def as_json(constraint: Any) -> str:
    """Quick, so it comes before any walk of a schema."""
    try:
        text = json.dumps(constraint, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except RecursionError:
        raise InvalidRequestError(f"a JSON schema may nest at most {MAX_NESTING} deep") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the constraint is not JSON or Unicode: {one_line(error)}") from None
    if size > 2 * MAX_GRAMMAR_LENGTH:
        raise InvalidRequestError(f"the constraint has {size} bytes; the limit is {2 * MAX_GRAMMAR_LENGTH}")
    return text


def _levels(value: Any) -> Iterator[list[Any]]:
    level = [value]
    while level:
        yield level
        containers = {id(each): each for each in level if isinstance(each, dict | list | tuple)}.values()
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]


def _with_plain_keys(schema: Any) -> Any:
    """llguidance lets an unlisted key spell a listed one with escapes, and so replace it. A pattern's keys cannot."""
    if isinstance(schema, list):
        return [_with_plain_keys(each) for each in schema]
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED and isinstance(value, dict):
            schema[keyword] = {name: _with_plain_keys(each) for name, each in value.items()}
        elif keyword in _HOLD_SCHEMAS:
            schema[keyword] = _with_plain_keys(value)
    is_open = schema.get("properties") and schema.get("additionalProperties", True) in (True, {})
    if is_open and not {"patternProperties", "$ref", *_UNIONS} & schema.keys():
        schema.update(patternProperties={"": True}, additionalProperties=False)
    return schema


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._unknown: set[str] = set()
        self._copied = 0  # bytes
        self._moved: dict[str, str] = {}  # the new name in `$defs` of each `$ref`'s target that may move

    def moved_targets(self) -> dict[str, Any]:
        targets: dict[str, Any] = {}
        while pending := [*self._moved.items()][len(targets) :]:
            for reference, name in pending:
                self._copied += len(as_json(target := target_of(reference, self._root)))
                if self._copied > 2 * MAX_GRAMMAR_LENGTH:
                    raise InvalidRequestError("a JSON schema refers to too much inside its unions; move that to $defs")
                targets[name] = self.rewrite(target)
        return targets

    def rewrite(self, schema: Any) -> Any:
        if isinstance(schema, list | tuple):
            return [self.rewrite(each) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        if schema.get("not") in ({}, True):  # zod's `undefined`
            return False
        held = {key: self._value(key, value) for key, value in schema.items() if key not in _CHECKED_AFTERWARDS}
        if "oneOf" in held and "anyOf" not in held:
            held["anyOf"] = held.pop("oneOf")
        if isinstance(held.get("anyOf"), list):
            held["anyOf"] = [each for each in held["anyOf"] if each is not False] or held["anyOf"]
        if held.get("nullable") is True:
            held |= _with_null(held)
        if schema.get("uniqueItems") is True and isinstance(
            items := self._followed(held.get("items")).get("enum"), list
        ):
            held.setdefault("maxItems", len(items))
        if "propertyNames" in schema and not {"properties", "patternProperties"} & held.keys():
            held |= self._keyed(self._followed(schema["propertyNames"]), held.get("additionalProperties", True))
        return _with_held_text(held)

    def _keyed(self, names: Schema, values: Any) -> dict[str, Any]:
        """`propertyNames` in the keywords that llguidance has."""
        listed = [names["const"]] if "const" in names else names.get("enum")
        if isinstance(listed, list) and self._copied < MAX_GRAMMAR_LENGTH:
            self._copied += len(listed) * len(as_json(values))  # copies of copies would grow without bound
            if self._copied < MAX_GRAMMAR_LENGTH:
                return {"properties": {str(name): values for name in listed}, "additionalProperties": False}
        if pattern := _with_held_text(dict(names)).get("pattern"):
            return {"patternProperties": {pattern: values}, "additionalProperties": False}
        return {}

    def _followed(self, schema: Any) -> Schema:
        if isinstance(schema, Mapping) and is_local(schema.get("$ref")):
            schema = target_of(schema["$ref"], self._root)
        return schema if isinstance(schema, Mapping) else {}

    def _value(self, keyword: str, value: Any) -> Any:
        if keyword in _HOLD_NAMED and isinstance(value, Mapping):
            return {name: self.rewrite(each) for name, each in value.items()}
        if keyword in _HOLD_SCHEMAS:
            return self.rewrite(value)
        if keyword == "$ref" and is_local(value) and not _REWRITTEN.isdisjoint(value.split("/")):  # as zod writes them
            return "#/$defs/" + self._moved.setdefault(value, f"moved-target-{len(self._moved)}")
        if keyword in (*_LOWER, *_UPPER) and _is_huge(value) and (value > 0) == (keyword in _UPPER):
            return _EXACT if value > 0 else -_EXACT  # narrower, so every answer still fits
        is_literal = keyword in ("const", "enum", "multipleOf", *_LOWER, *_UPPER)
        if is_literal and any(_is_huge(each) for level in _levels(value) for each in level):
            raise InvalidRequestError(f"{keyword} cannot be enforced with a number beyond 2**53; make it a string")
        if keyword not in _KNOWN:
            self._refuse_misspelling(str(keyword))
        return value

    def _refuse_misspelling(self, keyword: str) -> None:
        """Any other unknown keyword is an annotation, as the standard says."""
        if keyword in self._unknown or len(self._unknown) >= _MOST_SPELLINGS or keyword.startswith("x-"):
            return
        self._unknown.add(keyword)
        if near := difflib.get_close_matches(keyword[:40].lower(), _LOWER_CASED, 1, cutoff=0.88):
            raise InvalidRequestError(
                f"a JSON schema has no keyword {keyword!r:.60}; did you mean {_LOWER_CASED[near[0]]!r}?"
            )


def _with_null(schema: Schema) -> dict[str, Any]:
    """The keywords that OpenAPI's `nullable` widens."""
    wider: dict[str, Any] = {}
    if isinstance(schema.get("type"), str) and schema["type"] != "null":
        wider["type"] = [schema["type"], "null"]
    for keyword, null in (("enum", None), ("anyOf", {"type": "null"})):
        if isinstance(schema.get(keyword), list) and null not in schema[keyword]:
            wider[keyword] = [*schema[keyword], null]
    return wider


def _with_held_text(schema: dict[str, Any]) -> dict[str, Any]:
    """A format that is unknown, and has no pattern to define it, stays for llguidance to refuse by name."""
    name, own = schema.get("format"), schema.get("pattern")
    if isinstance(own, str):
        patterns.require_small(own)
        schema["pattern"] = patterns.regular_part(own)
        if not schema["pattern"]:
            del schema["pattern"]
    if not isinstance(name, str):
        return schema
    kinds = schema.get("type", "string")
    is_text = "string" in (kinds if isinstance(kinds, list) else [kinds])
    is_defined = own is not None or name in patterns.FORMAT_PATTERNS or name in patterns.ANY_TEXT_FORMATS
    if name not in patterns.LLGUIDANCE_FORMATS and (is_defined or not is_text):
        del schema["format"]
    if is_text and name in patterns.FORMAT_PATTERNS:
        schema.setdefault("pattern", f"^{patterns.FORMAT_PATTERNS[name]}$")
    return schema


def _is_huge(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > _EXACT
