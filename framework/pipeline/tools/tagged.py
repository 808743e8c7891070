"""Reads arguments that stand as raw text between tags, and types them by the tool's schema."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from framework.pipeline.schemas.references import json_type
from framework.pipeline.tools.layouts import Tagged, as_json, loosely
from framework.pipeline.tools.literals import escaped, parse_python
from framework.pipeline.tools.scanner import MalformedError, Reading, Scanner, Sink, any_of

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LONGEST_WORD = 16  # with the spaces around it


def read_tagged(
    scanner: Scanner, syntax: Tagged, sink: Sink, options_for: Callable[[str], list[dict[str, Any]]]
) -> Reading[None]:
    """Writes JSON, all but its last brace."""
    sink("{")
    comma = ""
    while not (yield from scanner.match(loosely(syntax.end))):
        opened = yield from scanner.need(loosely(syntax.open))
        key, told = opened["key"].strip(), opened.groupdict().get("is_string")
        options = [{"type": "string"}] if told == "true" else options_for(key)
        sink(f"{comma}{as_json(key)}: ")
        value = _Value(sink, [] if told == "false" else options)
        yield from _read_text(scanner, syntax, value.add)
        value.end()
        comma = ", "


def _read_text(scanner: Scanner, syntax: Tagged, sink: Sink) -> Reading[None]:
    if syntax.open.endswith("\n"):
        yield from scanner.match("\n")
    follower = f"{loosely(syntax.open.partition('{key}')[0])}|{loosely(syntax.end)}"
    parts: list[str] = []

    def keep(text: str) -> None:
        parts.append(text)
        sink(text)

    while found := (yield from scanner.stream(any_of(syntax.close, syntax.close.strip()), keep)):
        if (yield from scanner.peek(follower)) or scanner.ends_within(follower):
            # A line that opens an argument which only this tag closes: the model left the first one open.
            if re.search(f"\n{re.escape(syntax.open.partition('{key}')[0])}", "".join(parts)):
                raise MalformedError
            return
        parts.clear()
        sink(found[0])  # the text only mentions the closing tag
    raise MalformedError


class _Value:
    """Streams a value as soon as it can only be a string."""

    def __init__(self, sink: Sink, options: list[dict[str, Any]]) -> None:
        self._sink = sink
        self._options = options
        self._types = {each["type"] for each in options}
        self._held: list[str] | None = []
        self._length = 0
        if self._types == {"string"}:
            self._release()

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(escaped(text))
            return
        self._held.append(text)
        self._length += len(text)
        if self._length > _LONGEST_WORD and self._types == {"string", "null"}:
            self._release()

    def end(self) -> None:
        self._sink('"' if self._held is None else _typed("".join(self._held), self._options))

    def _release(self) -> None:
        self._sink('"' + escaped("".join(self._held or ())))
        self._held = None


def _typed(text: str, options: list[dict[str, Any]]) -> str:
    """As JSON. Where the schema allows a string and another type, the other wins if the text spells it."""
    types = {each["type"] for each in options}
    if any(each["type"] == "string" and text in each.get("enum", ()) for each in options):
        return as_json(text)
    with contextlib.suppress(ValueError):
        value = _parsed(text, types)
        kind = "number" if json_type(value) == "integer" and "number" in types else json_type(value)
        if "string" not in types or (kind != "string" and kind in types):
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return written.encode(errors="backslashreplace").decode()  # half of a surrogate pair stays escaped
    return as_json(text)


def _parsed(text: str, types: set[str]) -> Any:
    if "string" not in types:
        if text.strip().lower() in _WORDS:
            return _WORDS[text.strip().lower()]
        with contextlib.suppress(ValueError):
            return int(text)
    return parse_python(text)
