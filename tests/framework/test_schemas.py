"""An answer that ends with `stop` fits its schema or class, whatever a grammar can hold of it."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Literal

import pydantic
import pytest
from forcing import ForbiddenError, ForcedEngine, marked_tokenizer
from schemas import DIGIT, record

from framework import InferRequest
from framework.backend import schema_problem

ASK = InferRequest(prompt="Hi")
TEXT = {"type": "string"}


@pytest.fixture(scope="module")
def engine():
    return ForcedEngine(marked_tokenizer())


class Size(enum.IntEnum):
    SMALL = 1


def row(kind):
    return pydantic.create_model("Row", v=(kind, ...))


HELD_CLASSES = [
    (decimal.Decimal, "-1.50", "$12"),
    (pydantic.condecimal(gt=0, max_digits=4, decimal_places=2), 12.25, 123.5),
    (pydantic.condecimal(max_digits=30, decimal_places=2), "1" * 28 + ".25", "1.255"),
    (datetime.date, "2024-02-29", "2023-02-29"),
    (datetime.date, "2000-02-29", "0000-01-01"),
    (datetime.datetime, "2024-01-31T23:59:59Z", "2024-01-31T23:59:60Z"),
    (pydantic.NaiveDatetime, "2024-01-31T10:00:00", "2024-01-31T10:00:00Z"),
    (dict[int, bool], {"-3": True}, {"x": True}),
    (dict[bool, int], {"true": 1}, {"x": 1}),
    (dict[Size, int], {"1": 1}, {"2": 1}),
    (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}),
    (dict[uuid.UUID, int], {str(uuid.UUID(int=1)): 1}, {"x": 1}),
    (dict[pydantic.constr(pattern="^a"), int], {"ab": 1}, {"b": 1}),
    (pydantic.UUID4, str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=1))),
    (pydantic.HttpUrl, "https://example.org/a", "ftp://example.org"),
    (pathlib.Path, "a/b c.txt", 1),
    (complex, "1+2j", "one"),
    (set[Literal["a", "b"]], ["a", "b"], ["a", "b", "a"]),
]
HELD_SCHEMAS = [
    ({"type": "object", "propertyNames": TEXT, "additionalProperties": DIGIT}, {"a": 1}, {"a": "b"}),
    ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True, 1),
    ({"type": "integer", "format": "int32", "nullable": True}, None, "a"),
    ({"type": "string", "format": "cuid", "pattern": "^c[a-z]+$"}, "cab", "ab"),
    ({"type": "number", "multipleOf": 0.1}, 0.3, 0.35),
]
CHECKED = [
    ({"type": "array", "uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1}, {"a": 1.0}], "uniqueItems"),
    ({**DIGIT, "not": {"const": 3}}, 4, 3, "not"),
    ({"oneOf": [DIGIT, {"type": "integer", "minimum": 5}]}, 4, 5, "oneOf"),
    ({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, "a.b", "a..b", "pattern"),
    ({"type": "string", "pattern": r"^(.)\1$"}, "aa", "ab", "pattern"),
    ({"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}, "maxLength"),
    ({"type": "object", "dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, "dependentRequired"),
]


def test_what_a_grammar_holds(engine):
    cases = [(row(kind), *rest) for kind, *rest in HELD_CLASSES]
    for schema, good, bad in cases + [(record(v=each), *rest) for each, *rest in HELD_SCHEMAS]:
        choice = engine.says(json.dumps({"v": good}), ASK, json_schema=schema)
        assert choice.finish_reason == "stop" and choice.message.parsed is not None, choice.message.parse_error
        with pytest.raises(ForbiddenError):
            engine.says(json.dumps({"v": bad}), ASK, json_schema=schema)


def test_what_it_cannot_hold_never_passes(engine):
    cases = [(record(v=schema), *rest) for schema, *rest in CHECKED]
    cases += [(row(set[int]), [1, 2], [1, 1], "uniqueItems"), (row(ipaddress.IPv4Network), "10.0.0.0/8", "x", "IPv4")]
    for schema, good, bad, cause in cases:
        assert engine.says(json.dumps({"v": good}), ASK, json_schema=schema).finish_reason == "stop"
        choice = engine.says(text := json.dumps({"v": bad}), ASK, json_schema=schema)
        assert (choice.finish_reason, choice.stop_reason) == ("content_filter", "json_schema")
        assert (choice.message.content, choice.message.parsed) == (text, None) and cause in choice.message.parse_error


def test_a_listed_key_cannot_come_again_in_disguise(engine):
    schema, text = {"type": "object", "properties": {"a": {"type": "boolean"}}}, r'{"a": true, "\u0061": 5}'
    assert engine.says('{"a": true, "b": 5}', ASK, json_schema=schema).message.parsed == {"a": True, "b": 5}
    with pytest.raises(ForbiddenError):
        engine.says(text, ASK, json_schema=schema)
    assert schema_problem(json.loads(text), schema | {"additionalProperties": DIGIT}) == "type does not hold at $.a"


def test_a_check_that_would_never_end_has_failed():
    assert "could not be checked" in schema_problem("a" * 60 + "!", {"pattern": "^(?=(a|aa)+$)"})
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    assert "too long" in schema_problem(1, {"$defs": doubling | {"d60": {}}, "$ref": "#/$defs/d0"})


FIRST = {"$ref": "#/properties/a/anyOf/1"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(a={"anyOf": [{"not": {}}, TEXT, DIGIT]}, b=FIRST), {"a": 1, "b": "x"}, {"a": 1, "b": 1}),
        (
            record(a={"oneOf": [TEXT, DIGIT]}, b={"$ref": "#/properties/a/oneOf/1"}),
            {"a": "", "b": 1},
            {"a": 1, "b": ""},
        ),
        ({"type": "array", "items": [TEXT, DIGIT]}, ["x", 1], [1, "x"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"anyOf": [TEXT, DIGIT], "nullable": True}, None, True),
        ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {"a": ["b"]}}, {}, {"a": 1}),
    ],
)
def test_references_into_unions_and_the_keywords_of_other_drafts(engine, schema, good, bad):
    choice = engine.says(json.dumps(good), ASK, json_schema=schema)
    assert (choice.finish_reason, choice.message.parsed) == ("stop", good)
    assert schema_problem(bad, schema).endswith(("$", "$.b", "$[0]"))


def test_a_class_may_have_an_infinite_default(engine):
    kind = pydantic.create_model("Limit", most=(float, float("inf")))
    assert engine.says("{}", ASK, json_schema=kind).message.parsed == kind()
