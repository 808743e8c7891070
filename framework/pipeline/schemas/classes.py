"""The schema of a config, which may be a pydantic class's."""

import functools
import math
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from framework.contract.errors import InvalidRequestError, one_line
from framework.contract.requests import RequestConfig
from framework.pipeline.schemas.patterns import ANY_TEXT_FORMATS, CLOCK, DATE, FORMAT_PATTERNS, LLGUIDANCE_FORMATS

_KEPT_CLASSES = 64
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?"
_KEY_PATTERNS = {"integer": _INTEGER, "number": _NUMBER, "boolean": "true|false"}
_KNOWN_FORMATS = (*FORMAT_PATTERNS, *LLGUIDANCE_FORMATS, *ANY_TEXT_FORMATS)


def schema_of(config: RequestConfig) -> dict[str, Any] | None:
    """`json_schema` as a dict, not to be changed. A class gets no properties but its own, unless it allows them."""
    if isinstance(given := config.json_schema, type):
        return _class_schema(given)
    # OpenAI's response_format, or its inner part, around the schema.
    for key, beside in (("json_schema", {"type"}), ("schema", {"type", "name", "description", "strict"})):
        if given and isinstance(given.get(key), dict) and given.keys() <= {key, *beside}:
            given = given[key]
    return given


@functools.lru_cache(_KEPT_CLASSES)
def _class_schema(model: type[BaseModel]) -> dict[str, Any]:
    try:
        schema = model.model_json_schema(schema_generator=_AsValidated)
    except Exception as error:
        raise InvalidRequestError(f"json_schema has no JSON schema: {one_line(error)}") from None
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def _text(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


class _AsValidated(GenerateJsonSchema):
    """pydantic's own schemas admit values that its validators refuse, such as any string for a Decimal."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        made = super().generate_inner(schema)
        if isinstance(default := made.get("default"), float) and not math.isfinite(default):
            del made["default"]  # which JSON cannot spell, and no answer needs
        if isinstance(name := made.get("format"), str) and name not in _KNOWN_FORMATS:
            return {key: value for key, value in made.items() if key != "format"}  # the class checks it
        return made

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        bounds = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
        number: JsonSchemaValue = {word: float(schema[key]) for key, word in bounds.items() if key in schema}
        places, digits = schema.get("decimal_places"), schema.get("max_digits")
        if "multiple_of" in schema or places is not None:
            number["multipleOf"] = float(schema.get("multiple_of", f"1e-{places}"))
        if digits is not None:
            limit = 10.0 ** (digits - (places or 0))
            number["exclusiveMinimum"] = max(number.get("exclusiveMinimum", -limit), -limit)
            number["exclusiveMaximum"] = min(number.get("exclusiveMaximum", limit), limit)
        if digits is not None and digits > 15:  # more than a JSON number keeps
            whole = f"0|[1-9][0-9]{{0,{digits - (places or 0) - 1}}}" if digits > (places or 0) else "0"
            return _text(f"-?(?:{whole})" + ("" if places == 0 else rf"(?:\.[0-9]{{1,{places or digits}}})?"))
        return {"type": "number", **number} if number else {"anyOf": [{"type": "number"}, _text(_NUMBER)]}

    def complex_schema(self, schema: Any) -> JsonSchemaValue:
        return _text(rf"{_NUMBER}(?:j|[+-][0-9]+(?:\.[0-9]+)?j)?")

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        is_naive = schema.get("tz_constraint") == "naive"
        return _text(f"{DATE}T{CLOCK}") if is_naive else super().datetime_schema(schema)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        schemes = "|".join(each.replace("+", r"\+") for each in schema.get("allowed_schemes") or ())
        return super().url_schema(schema) | ({"pattern": f"^(?:{schemes})://[A-Za-z0-9]"} if schemes else {})

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        made = super().dict_schema(schema)
        if "patternProperties" in made:
            return {"additionalProperties": False, **made}
        if "keys_schema" not in schema:
            return made
        keys = self.resolve_ref_schema(self.generate_inner(schema["keys_schema"]))
        if (pattern := _KEY_PATTERNS.get(str(keys.get("type")))) is None:
            return made
        listed = {"enum": [str(each) for each in keys["enum"]]} if "enum" in keys else _text(pattern)
        return {**made, "propertyNames": listed}
