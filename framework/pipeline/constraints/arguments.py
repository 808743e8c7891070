"""The grammar of a call's arguments, in the model's own spelling. What it cannot hold is checked afterwards."""

from collections.abc import Callable, Sequence
from typing import Any

from framework.contract.errors import InvalidRequestError
from framework.pipeline.constraints.lark import ANY_TEXT, LarkBuilder, Lexeme, literal, pattern, text_without
from framework.pipeline.schemas.enforceable import enforceable_schema
from framework.pipeline.schemas.patterns import LLGUIDANCE_FORMATS, as_whole_match
from framework.pipeline.schemas.references import Schema, alternatives, standalone
from framework.pipeline.tools.layouts import Literals, Tagged, as_json, with_quote

_COMPACT = {"item_separator": ",", "key_separator": ":"}
_KEY = pattern(r"[\w.$-]+")
_PYTHON_WORDS = {"boolean": (True, False), "null": (None,)}
_PYTHON_STRING = pattern(r"""'(?:[^'\\\n]|\\['"\\nrt])*'""")
_TEXT_RULES = {"enum", "pattern", "format", "minLength", "maxLength"}

_Member = Callable[[str | Lexeme, Any], str]  # the rule for a key and the schema of its value


def arguments_rule(lark: LarkBuilder, syntax: Literals | Tagged, schema: Schema, name: str) -> str:
    """`name` is unique within the grammar."""
    if isinstance(syntax, Literals) and not (syntax.keywords or syntax.quote):
        return lark.embed({"x-guidance": _COMPACT, **schema} if syntax.compact else schema)
    root = enforceable_schema(schema)
    objects = [each for each in alternatives(root, root) if each["type"] == "object"]
    if isinstance(syntax, Tagged):
        members = _either([_members(lark, each, _Tags(lark, syntax, root).member, "") for each in objects])
        return f"{members} {lark.markup(syntax.end)}"
    if syntax.quote:
        return _Quoted(lark, syntax.quote, root, name).rule_for(objects)
    members = _either([_members(lark, each, _Keywords(lark, root).member, '", "') for each in objects])
    return f'"(" {members} ")"'


def _either(rules: Sequence[str]) -> str:
    if not rules:
        raise InvalidRequestError("no value fits a part of a tool's parameters")
    return f"({' | '.join(rules)})"


def _members(lark: LarkBuilder, schema: Schema, member: _Member, comma: str, *, by_name: bool = False) -> str:
    """The listed properties in order, and then any others that the schema allows."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise InvalidRequestError("in a JSON schema, properties is an object and required is a list of names")
    needed = set(required)
    listed = {**listed, **{key: True for key in required if key not in listed}}
    unlisted = f" & ~({' | '.join(map(literal, listed))})" if listed else ""
    by_pattern = schema.get("patternProperties")
    keys = [(_KEY, schema.get("additionalProperties", True))]
    keys += [
        (f"{_KEY} & {_matching(key)}", rule)
        for key, rule in (by_pattern if isinstance(by_pattern, dict) else {}).items()
    ]
    others = [member(Lexeme(key + unlisted), rule) for key, rule in keys if rule is not False]
    other = lark.rule(" | ".join(others)) if others else None
    rest = lark.rule(f"({comma} {other})*" if other else "")
    first = lark.rule(f"({other} {rest})?" if other else "")
    for key in reversed(sorted(listed, key=str.lower) if by_name else list(listed)):
        if listed[key] is not False:
            item = lark.rule(member(key, listed[key]))
            first = lark.rule(f"{item} {rest}" if key in needed else f"{item} {rest} | {first}")
            rest = lark.rule(f"({comma} {item}){'' if key in needed else '?'} {rest}")
    return first


def _matching(expression: Any) -> str:
    whole = as_whole_match(expression) if isinstance(expression, str) else None
    return pattern(whole) if whole else ANY_TEXT


def _raw_text(schema: Schema) -> str:
    """A string with no quotes and no escapes."""
    if "enum" in schema:
        return " | ".join(map(literal, schema["enum"]))
    if schema.get("format", LLGUIDANCE_FORMATS[0]) not in LLGUIDANCE_FORMATS:
        raise InvalidRequestError(f"the format {schema['format']!r:.60} cannot be enforced")
    rules = [_matching(schema.get("pattern"))]
    if "minLength" in schema or "maxLength" in schema:
        rules.append(f"/(?s:.{{{_count(schema, 'minLength') or 0},{_count(schema, 'maxLength', '')}}})/")
    return " & ".join(rules)


def _count(schema: Schema, keyword: str, default: Any = None) -> Any:
    if keyword in schema and not (isinstance(schema[keyword], int) and schema[keyword] >= 0):
        raise InvalidRequestError(f"{keyword} must be a whole number, not {schema[keyword]!r:.60}")
    return schema.get(keyword, default)


def _python_words(options: Sequence[Schema]) -> list[str]:
    return [
        literal(repr(value))
        for each in options
        if each["type"] in _PYTHON_WORDS
        for value in each.get("enum", _PYTHON_WORDS[each["type"]])
    ]


class _Tags:
    def __init__(self, lark: LarkBuilder, syntax: Tagged, root: Schema) -> None:
        self._lark, self._syntax, self._root = lark, syntax, root

    def member(self, key: str | Lexeme, schema: Any) -> str:
        lark, syntax = self._lark, self._syntax
        options = alternatives(schema, self._root)
        texts = [each for each in options if each["type"] == "string"]
        others = [each for each in options if each["type"] != "string"]
        if "{is_string}" not in syntax.open and any(not _TEXT_RULES & each.keys() for each in texts):
            others = []  # any text spells these too
        rules = []
        if texts:
            body = text_without(syntax.close.strip(), body=" | ".join(f"({_raw_text(each)})" for each in texts))
            opener = lark.markup(syntax.open, key=key, is_string="true")
            rules.append(f"{opener} {lark.markup('{text}' + syntax.close, text=body)}")
        if others:
            values = [lark.embed(standalone({"anyOf": others}, self._root)), *_python_words(others)]
            opener = lark.markup(syntax.open, key=key, is_string="false")
            rules.append(f"{opener} {_either(values)} {lark.markup(syntax.close)}")
        return f"{_either(rules)} {lark.markup(syntax.after)}"


class _Keywords:
    def __init__(self, lark: LarkBuilder, root: Schema) -> None:
        self._lark, self._root = lark, root

    def member(self, key: str | Lexeme, schema: Any) -> str:
        options = alternatives(schema, self._root)
        values = [self._lark.embed(standalone({"allOf": [schema]}, self._root)), *_python_words(options)]
        for each in options:
            if each["type"] == "string" and not _TEXT_RULES & each.keys():
                values.append(_PYTHON_STRING)
            elif each["type"] == "string":
                values += [literal(repr(text)) for text in each.get("enum", ())]
        return f"{self._lark.markup('{key}=', key=key)} {_either(values)}"


class _Quoted:
    """Gemma's relative of JSON, whose template also sorts the keys."""

    def __init__(self, lark: LarkBuilder, quote: str, root: Schema, name: str) -> None:
        self._lark, self._quote, self._root, self._name = lark, quote, root, name
        self._rules: dict[str, str] = {}
        self._waiting: list[tuple[str, Any]] = []

    def rule_for(self, options: Sequence[Schema]) -> str:
        rule = _either([self._typed(each) for each in options])
        while self._waiting:  # not by recursion, since a schema may refer to itself
            name, schema = self._waiting.pop()
            self._lark.define(name, _either([self._typed(each) for each in alternatives(schema, self._root)]))
        return rule

    def _value(self, schema: Any) -> str:
        if (key := as_json(schema)) not in self._rules:
            self._rules[key] = f"{self._name}_{len(self._rules)}"
            self._waiting.append((self._rules[key], schema))
        return self._rules[key]

    def _member(self, key: str | Lexeme, schema: Any) -> str:
        return f"{self._lark.markup('{key}:', key=key)} {self._value(schema)}"

    def _typed(self, schema: Schema) -> str:
        lark, quote = self._lark, self._quote
        if schema["type"] == "string":
            return lark.markup(f"{quote}{{text}}{quote}", text=text_without(quote, body=_raw_text(schema)))
        if "enum" in schema:
            spelt = (with_quote(each, quote).split(quote) for each in schema["enum"])
            return _either([f" {lark.markup(quote)} ".join(map(literal, each)) for each in spelt])
        if schema["type"] == "object":
            return f'"{{" {_members(lark, schema, self._member, literal(","), by_name=True)} "}}"'
        if schema["type"] == "array":
            return f'"[" {self._items(schema)} "]"'
        return _either(
            [lark.embed(standalone(schema, self._root)), *_python_words([schema] * (schema["type"] == "null"))]
        )

    def _items(self, schema: Schema) -> str:
        if isinstance(fixed := schema.get("prefixItems", schema.get("items")), list):
            return ' "," '.join(map(self._value, fixed))
        least, most = _count(schema, "minItems", 0), _count(schema, "maxItems")
        if most == 0 or fixed is False:
            return ""
        item = self._value(True if fixed is None else fixed)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f"({item} {more}){'' if least else '?'}"
