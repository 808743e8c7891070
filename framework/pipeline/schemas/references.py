"""Following a schema's `$ref`s and unions."""

from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from framework.contract.errors import InvalidRequestError

Schema: TypeAlias = Mapping[str, Any]

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_ALTERNATIVES = 2000
_MOST_LINKS = 100
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_DOCUMENT_KEYS = ("$defs", "definitions", "$schema", "$id")


def is_local(reference: Any) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def target_of(reference: str, root: Schema) -> Any:
    found: Any = root
    try:
        if not is_local(reference):
            raise LookupError
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise InvalidRequestError(f"the $ref {reference!r:.80} names no part of its schema") from None
    return found


def standalone(part: Schema, root: Schema) -> dict[str, Any]:
    """`part` as a schema of its own, with only the definitions that it reaches."""
    names: dict[str, str] = {}
    reached: list[str] = []

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(each) for each in value]
        if not isinstance(value, Mapping):
            return value
        copy = {key: moved(each) for key, each in value.items() if not (value is root and key in _DOCUMENT_KEYS)}
        if is_local(reference := value.get("$ref")):
            if reference not in names:
                names[value["$ref"]] = f"d{len(names)}"
                reached.append(value["$ref"])
            copy["$ref"] = f"#/$defs/{names[value['$ref']]}"
        return copy

    schema: dict[str, Any] = moved(part)
    definitions = {names[each]: moved(target_of(each, root)) for each in reached}  # the list grows meanwhile
    return {**schema, "$defs": definitions} if definitions else schema


def json_type(value: Any) -> str:
    kinds = {bool: "boolean", str: "string", int: "integer", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def alternatives(schema: Any, root: Schema) -> list[dict[str, Any]]:
    """The schema as a union of flat ones, each with one `type` and perhaps an `enum`.

    Where two parts of an `allOf` set one keyword the later wins, so the union may admit more than the schema does.
    """
    return [typed for each in _Flattener(root).flat(schema, 0) for typed in _by_type(each)]


class _Flattener:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def flat(self, schema: Any, depth: int) -> list[dict[str, Any]]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if schema.get("not") in ({}, True):
            return []
        parts = [*_listed(schema.get("allOf"))]
        if "$ref" in schema:
            parts.append(target_of(schema["$ref"], self._root))
        unions = [[part] for part in parts] + [_listed(schema[key]) for key in ("anyOf", "oneOf") if key in schema]
        found = [{key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}]
        for union in unions:
            self._spend(len(union), depth)
            options = [each for option in union for each in self.flat(option, depth + 1)]
            self._spend((len(found) - 1) * len(options), depth)
            found = [_merged(option, each) for each in found for option in options]
        return found

    def _spend(self, steps: int, depth: int) -> None:
        self._steps += max(steps, 0)
        if self._steps > _MOST_ALTERNATIVES or depth > _MOST_LINKS:
            raise InvalidRequestError("a tool's schema has too many unions, or a $ref that leads only to itself")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _merged(first: Schema, second: Schema) -> dict[str, Any]:
    merged = {**first, **second}
    if all(isinstance(each.get("properties"), Mapping) for each in (first, second)):
        merged["properties"] = {**second["properties"], **first["properties"], **second["properties"]}  # earlier first
    if "required" in first:
        merged["required"] = [*_listed(first["required"]), *_listed(second.get("required"))]
    return merged


def _by_type(schema: dict[str, Any]) -> list[dict[str, Any]]:
    rest = {key: value for key, value in schema.items() if key not in ("const", "nullable", *_DOCUMENT_KEYS)}
    null = [{"type": "null"}] if schema.get("nullable") is True else []
    if "const" in schema or isinstance(schema.get("enum"), list):
        groups: dict[str, list[Any]] = {}
        for value in [schema["const"]] if "const" in schema else schema["enum"]:
            groups.setdefault(json_type(value), []).append(value)
        return [{"type": kind, "enum": values} for kind, values in groups.items()] + null
    implied = [kind for key, kind in _IMPLIED_TYPES.items() if key in schema][:1]
    given = schema.get("type")
    named = [kind for kind in (*JSON_TYPES, "integer") if kind in (given if isinstance(given, list) else [given])]
    return [{**rest, "type": kind} for kind in named or implied or JSON_TYPES] + null


def property_schema(schema: Schema, key: str) -> Any:
    """Of one of the `alternatives`. A key that it does not describe may hold anything."""
    listed = schema.get("properties")
    if isinstance(listed, Mapping) and key in listed:
        return listed[key]
    return other if isinstance(other := schema.get("additionalProperties"), Mapping) else True
