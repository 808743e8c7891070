"""Checks a finished value against the whole of its schema."""

import contextlib
import functools
import json
import operator
import re
import time
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from framework.contract.errors import one_line
from framework.pipeline.schemas import patterns
from framework.pipeline.schemas.references import Schema, is_local, target_of

# A schema's author can make a check take exponential time. One that runs out has not passed.
_SECONDS = 0.25
_SECONDS_A_CHARACTER = 1e-4
_FREE_STEPS = 100  # references that are followed whatever the time, which may have gone on collecting garbage
_MATCHING_SHARE = 0.2
_NEEDS_UNICODE = re.compile(r"\\[pPsS]")  # elsewhere \d and \w are ASCII, as in JavaScript
_LAST_ANCHOR = re.compile(r"(?<!\\)\$\Z")
_MOST_LINKS = 100_000
_IN_EVERY_DRAFT = (
    *("dependencies", "dependentRequired", "dependentSchemas", "prefixItems", "additionalItems"),
    *("const", "contains", "if", "propertyNames"),
)
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def schema_problem(value: Any, schema: Schema) -> str | None:
    """Why `value` does not fit, or None if it does."""
    import jsonschema
    import referencing

    stock = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        own = _Keywords(schema, stock.VALIDATORS, len(json.dumps(value)))
        kind = jsonschema.validators.extend(stock, own.by_name())  # type: ignore[no-untyped-call]
        # An empty registry, so that a `$ref` is never downloaded.
        error = next(kind(own.root, registry=referencing.Registry()).iter_errors(value), None)
    except Exception as failure:  # a schema that is not valid may raise anything
        return f"the schema could not be checked ({one_line(failure)})"
    return None if error is None else f"{error.validator} does not hold at {error.json_path}"


def _unless(holds: bool) -> Iterator[Any]:
    import jsonschema

    if not holds:
        yield jsonschema.ValidationError("")


@functools.lru_cache(32)
def _compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it can time out

    patterns.require_small(pattern)
    flags = 0 if _NEEDS_UNICODE.search(pattern) else regex.ASCII
    # Python's `$` also matches before a last line break.
    return regex.compile(_LAST_ANCHOR.sub(r"\\Z", pattern), flags, cache_pattern=False)


@functools.cache
def _format_matcher(name: str) -> Any:
    from llguidance import LLMatcher, LLTokenizer

    grammar = {"grammars": [{"json_schema": {"type": "string", "format": name}}]}
    return LLMatcher(LLTokenizer("byte"), json.dumps(grammar), log_level=0)


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _canonical(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_canonical, value))
    return isinstance(value, bool), value  # Python's True equals 1


class _Keywords:
    """Those that jsonschema checks with no bound on time, in binary fractions, or not at all."""

    def __init__(self, schema: Schema, stock: Mapping[str, Any], size: int) -> None:
        self.root = _undeclared(schema)
        self._stock = stock
        seconds = _SECONDS + size * _SECONDS_A_CHARACTER
        self._deadline = time.thread_time() + seconds
        self._matching_seconds = seconds * _MATCHING_SHARE
        self._free_steps = _FREE_STEPS + size

    def by_name(self) -> dict[str, Any]:
        import jsonschema

        # Schemas often lose their `$schema`, or name one draft and use another's keywords.
        drafts = {**jsonschema.Draft7Validator.VALIDATORS, **jsonschema.Draft202012Validator.VALIDATORS}
        return {
            **{name: drafts[name] for name in _IN_EVERY_DRAFT},
            **{name: functools.partial(self._or_null, drafts[name]) for name in ("enum", "anyOf", "oneOf")},
            **{name: functools.partial(self._bound, name) for name in _BOUNDS},
            "type": functools.partial(self._or_null, self._stock["type"]),
            "items": self._items,
            "$ref": self._reference,
            "$dynamicRef": self._unchecked,
            "$recursiveRef": self._unchecked,
            "unevaluatedProperties": self._unchecked,
            "pattern": self._pattern,
            "format": self._format,
            "multipleOf": self._multiple_of,
            "uniqueItems": self._unique_items,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }

    def _step(self) -> None:
        self._free_steps -= 1
        if self._free_steps < 0 and time.thread_time() > self._deadline:
            raise TimeoutError("it takes too long")

    def _matches(self, pattern: str, text: str) -> bool:
        self._step()
        search, timeout = _compiled(pattern).search, self._matching_seconds
        while self._matching_seconds > 0:
            start = time.thread_time()
            try:
                with contextlib.suppress(TimeoutError):
                    return search(text, timeout=timeout) is not None
            finally:
                self._matching_seconds -= time.thread_time() - start
            timeout *= 2  # its clock also counts the time of the engine's other threads
        raise TimeoutError("a pattern takes too long")

    def _unchecked(self, validator: Any, rule: Any, value: Any, schema: Schema) -> Any:
        raise ValueError("it has a keyword that is not supported")

    def _reference(self, validator: Any, reference: str, value: Any, schema: Schema) -> Any:
        self._step()
        if not is_local(reference):
            return self._stock["$ref"](validator, reference, value, schema)
        target = target_of(reference, self.root)
        for _ in range(_MOST_LINKS):  # a long chain would overflow the stack
            if not (isinstance(target, Mapping) and len(target) == 1 and is_local(target.get("$ref"))):
                break
            target = target_of(target["$ref"], self.root)
            self._step()
        return validator.descend(value, target)

    def _or_null(self, check: Any, validator: Any, rule: Any, value: Any, schema: Schema) -> Any:
        is_excused = value is None and schema.get("nullable") is True  # as transformers describes an Optional
        return () if is_excused else check(validator, rule, value, schema)

    def _bound(self, name: str, validator: Any, limit: Any, value: Any, schema: Schema) -> Any:
        if isinstance(limit, bool):  # draft 4 and OpenAPI 3.0 say so whether the bound beside it is exclusive
            limit = schema.get(name.removeprefix("exclusive").lower()) if limit else None
        return _unless(limit is None or not validator.is_type(value, "number") or _BOUNDS[name](value, limit))

    def _items(self, validator: Any, rule: Any, value: Any, schema: Schema) -> Any:
        import jsonschema

        draft = jsonschema.Draft7Validator if isinstance(rule, list) else jsonschema.Draft202012Validator
        return draft.VALIDATORS["items"](validator, rule, value, schema)

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Schema) -> Any:
        return _unless(not isinstance(value, str) or self._matches(pattern, value))

    def _format(self, validator: Any, name: str, value: Any, schema: Schema) -> Any:
        if not isinstance(value, str):
            return ()
        if name in patterns.FORMAT_PATTERNS:
            return _unless(self._matches(f"^{patterns.FORMAT_PATTERNS[name]}$", value))
        if name not in patterns.LLGUIDANCE_FORMATS:
            return ()
        return _unless(_format_matcher(name).deep_copy().consume_tokens(list(json.dumps(value).encode())))

    def _multiple_of(self, validator: Any, step: float, value: Any, schema: Schema) -> Any:
        return _unless(not validator.is_type(value, "number") or Fraction(str(value)) % Fraction(str(step)) == 0)

    def _unique_items(self, validator: Any, unique: bool, value: Any, schema: Schema) -> Any:
        return _unless(not (unique and isinstance(value, list)) or len({*map(_canonical, value)}) == len(value))

    def _pattern_properties(self, validator: Any, rules: Schema, value: Any, schema: Schema) -> Any:
        for key, each in value.items() if isinstance(value, dict) else ():
            for pattern, rule in rules.items():
                if self._matches(pattern, key):
                    yield from validator.descend(each, rule, path=key)

    def _additional_properties(self, validator: Any, rule: Any, value: Any, schema: Schema) -> Any:
        listed, by_pattern = schema.get("properties", ()), schema.get("patternProperties", ())
        for key, each in value.items() if isinstance(value, dict) else ():
            if key not in listed and not any(self._matches(pattern, key) for pattern in by_pattern):
                yield from _unless(False) if rule is False else validator.descend(each, rule, path=key)


def _undeclared(value: Any) -> Any:
    """A `$schema`, at any depth, would bring jsonschema's own keywords back."""
    if isinstance(value, Mapping):
        return {key: _undeclared(each) for key, each in value.items() if key != "$schema" or not isinstance(each, str)}
    return [_undeclared(each) for each in value] if isinstance(value, list | tuple) else value
