"""A JSON schema as Anthropic's constrained decoding takes it."""

import json
from collections.abc import Mapping
from typing import Any

from framework import UnsupportedError

_TAKEN = ("type", "enum", "const", "required", "title", "description", "$ref")
_UNREAD = ("$schema", "$id", "$comment", "additionalProperties")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")


def supported_schema(schema: Any) -> Any:
    """A keyword that it would refuse moves to the description. The answer is checked against the whole schema."""
    if not isinstance(schema, Mapping):
        return schema
    kept: dict[str, Any] = {}
    told: dict[str, Any] = {}
    for name, value in schema.items():
        if name in ("properties", "$defs", "definitions"):
            kept[name] = {key: supported_schema(each) for key, each in value.items()}
        elif name in ("anyOf", "oneOf", "allOf"):
            kept["anyOf" if name == "oneOf" else name] = [supported_schema(each) for each in value]
        elif name == "items":
            kept[name] = supported_schema(value)
        elif name in _TAKEN or (name == "format" and value in _FORMATS) or (name == "minItems" and value in (0, 1)):
            kept[name] = value
        elif name not in _UNREAD:
            told[name] = value
    kinds = schema.get("type")
    if "properties" in schema or "object" in (kinds if isinstance(kinds, list) else [kinds]):
        others = schema.get("additionalProperties")
        if isinstance(others, Mapping) or ("properties" not in schema and others is not False):
            raise UnsupportedError("the Messages API can hold an object only to the properties that its schema names")
        kept["additionalProperties"] = False
    if told:
        kept["description"] = f"{kept.get('description', '')} {json.dumps(told, ensure_ascii=False)}".strip()
    return kept
