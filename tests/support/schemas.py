"""Twenty varied JSON schemas. Each is bounded, so that even a random model reaches its end."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    {"type": "integer", "minimum": 40, "maximum": 45},
    {"type": "integer", "multipleOf": 7, "minimum": -100, "exclusiveMaximum": 500},
    {"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.25},
    {"type": "array", "items": DIGIT, "minItems": 3, "maxItems": 3},
    {"type": "string", "pattern": "^[xy]+$", "minLength": 6, "maxLength": 6},
    {"enum": ["🌧️ rain", "☀️ sun", "雪", 'a "quote"', None, 3]},
    {"const": {"a": [1, 2, {"b": "é"}]}},
    {"type": ["boolean", "null"]},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    record(outer=record(middle=record(inner={"type": "array", "items": record(x=DIGIT), "maxItems": 2}))),
    record(**{"mood 😀": {"enum": ["😀", "😢"]}, "line\nbreak": DIGIT}),
    {**record(a=DIGIT, b=WORD, c={"type": "boolean"}), "required": ["b"]},
    {"$defs": {"point": record(x=DIGIT, y=DIGIT)}, **record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"})},
    {
        "$defs": {"digit": DIGIT, "maybe": {"anyOf": [{"$ref": "#/$defs/digit"}, {"type": "null"}]}},
        "$ref": "#/$defs/maybe",
    },
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 30, "multipleOf": 3}]},
]
RECURSIVE = record(value=DIGIT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]})
