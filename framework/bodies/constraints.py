"""The many ways in which the APIs ask for constrained output."""

from typing import Any

from framework.bodies.fields import Fields, parse_json, set_once, shown
from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.requests import MAX_GRAMMAR_LENGTH

_VLLM_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_ANY_OBJECT = {"type": "object"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def read_schema(value: Any) -> Any:
    """Several APIs send a schema as text."""
    if isinstance(value, str) and len(value) > (limit := 2 * MAX_GRAMMAR_LENGTH):
        raise InvalidRequestError(f"the JSON schema has {len(value)} characters; the limit is {limit}")
    schema = parse_json(value.encode(), "the JSON schema") if isinstance(value, str) else value
    refuse_outside_references(schema)
    return schema


def refuse_outside_references(value: Any) -> None:
    """Whatever reads the schema, here or on a server behind this one, might fetch them."""
    if isinstance(value, dict):
        for name in _REFERENCES:
            if isinstance(target := value.get(name), str) and not target.startswith("#"):
                raise UnsupportedError(f"a schema's {name} must start with #, not be {shown(target)}")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(part, dict | list):
            refuse_outside_references(part)


def with_constraint(config: dict[str, Any], fields: Fields) -> dict[str, Any]:
    """Adds what OpenAI's `response_format`, or vLLM's fields old and new, ask for."""
    config = dict(config)
    structured = fields.inner("structured_outputs")
    for theirs, ours in _VLLM_CONSTRAINTS.items():
        set_once(config, ours, structured.get(theirs), "structured_outputs")
        set_once(config, ours, fields.get(f"guided_{theirs}"), f"guided_{theirs}")
    set_once(config, "json_schema", _ANY_OBJECT if structured.get("json_object", bool) else None, "structured_outputs")
    structured.finish()
    if "response_format" in fields:
        set_once(config, *_response_format(fields.inner("response_format")), "response_format")
    fields.allow("response_format")
    return config | ({"json_schema": read_schema(config["json_schema"])} if "json_schema" in config else {})


def _response_format(fields: Fields) -> tuple[str, Any]:
    """`value` is where TGI's and the hub's clients put a schema or a regex."""
    kind = fields.require("type", str)
    if kind == "json_schema" and "value" not in fields:
        described = fields.inner("json_schema")
        described.allow("name", "description", "strict")
        found = "json_schema", described.get("schema", dict, _ANY_OBJECT)
        described.finish()
    elif kind == "json_object":
        found = "json_schema", fields.get("value", default=_ANY_OBJECT)
    elif kind == "text":
        found = "json_schema", None
    else:
        return read_tgi_grammar(fields)
    fields.finish()
    return found


def read_output_format(fields: Fields) -> Any:
    """The schema in Responses' `text.format` or Messages' `output_config.format`. None is plain text."""
    kind = fields.get("type", str, "text" if not fields.values else "json_schema")
    if kind not in ("text", "json_object", "json_schema"):
        raise UnsupportedError(f"this server cannot do {fields.where}.type={shown(kind)}")
    schema = fields.require("schema", dict) if kind == "json_schema" else _ANY_OBJECT if kind == "json_object" else None
    fields.allow("name", "description", "strict")
    fields.finish()
    return read_schema(schema)


def read_tgi_grammar(fields: Fields) -> tuple[str, Any]:
    kind = fields.require("type", str)
    if kind not in ("json", "json_schema", "regex"):
        raise UnsupportedError(f"this server cannot do {fields.where}.type={shown(kind)}")
    value = fields.inner("value").require("schema") if kind == "json_schema" else fields.require("value")
    fields.finish()
    return ("regex", value) if kind == "regex" else ("json_schema", read_schema(value))
