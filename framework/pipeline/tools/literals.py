"""Reads a value in JSON, Python's or Gemma's spelling as it is written, and writes it out as JSON."""

import json
import math
import re
from collections.abc import Callable

from framework.pipeline.tools.layouts import Literals, as_json
from framework.pipeline.tools.scanner import SPACES, MalformedError, Reading, Scanner, Sink, any_of

_DEEPEST = 100
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = ("true", "false", "null")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_ESCAPE = r'["\\/bfnrt]|u[0-9a-fA-F]{4}'
_PYTHON_ESCAPE = "'|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}"
# Some templates, and so their models, escape no quotes. One that is followed by anything else is part of the text.
_AFTER_ARGUMENT = rf"""{SPACES}(?:,?{SPACES}\)|,{SPACES}[^\s=,()'"]{{1,256}}{SPACES}=)"""
_AFTER_ITEM = rf"{SPACES}[,:\]}}]"


def escaped(text: str) -> str:
    return as_json(text)[1:-1]


def parse_python(text: str) -> object:
    """One whole value, as JSON or Python spells it. Raises ValueError."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(f"[{text}]", last=True)
    try:
        for _ in LiteralReader(scanner, Literals(keywords=True)).value(pieces.append):
            pass
    except MalformedError:
        raise ValueError("it is no value") from None
    (value,) = json.loads("".join(pieces))
    if len(scanner.taken()) != len(text) + 2:
        raise ValueError("more follows the value")
    return value


class LiteralReader:
    def __init__(self, scanner: Scanner, syntax: Literals) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._quotes = any_of('"', *filter(None, [syntax.quote, "'" * syntax.keywords]))

    def arguments(self, sink: Sink, is_text: Callable[[str], bool] = lambda key: False) -> Reading[None]:
        """Writes all but the last brace. An argument that `is_text` is a string, even if it has no quotes."""
        opener, assign, closer = (r"\(", "=", r"\)") if self._syntax.keywords else (r"\{", ":", r"\}")
        yield from self.mark(opener)
        sink("{")
        is_first = True
        while (yield from self.goes_on(closer, is_first)):
            key = yield from self.key(assign)
            sink(f"{'' if is_first else ', '}{key}: ")
            is_plain = self._syntax.keywords or self._syntax.quote is not None
            yield from self.value(sink, 0, is_plain and is_text(json.loads(key)))
            is_first = False

    def mark(self, pattern: str) -> Reading[None]:
        yield from self._scanner.run(r"\S")
        yield from self._scanner.need(pattern)

    def goes_on(self, closer: str, is_first: bool) -> Reading[bool]:
        """Takes the comma before another item, or else the closing bracket."""
        scanner = self._scanner
        yield from scanner.run(r"\S")
        if (yield from scanner.match(closer)):
            return False
        if not is_first:
            yield from scanner.need(",")
        return not (self._syntax.keywords and (yield from scanner.match(SPACES + closer)))

    def key(self, assign: str = ":") -> Reading[str]:
        """As JSON."""
        scanner, pieces = self._scanner, list[str]()
        yield from scanner.run(r"\S")
        if quote := (yield from scanner.match(self._quotes)):
            yield from self._string(pieces.append, quote[0], _AFTER_ITEM)
        elif assign == "=" or self._syntax.quote:
            pieces.append(as_json((yield from scanner.need(rf"[^{assign},(){{}}<]{{1,256}}+(?={assign})"))[0].strip()))
        else:
            raise MalformedError
        yield from self.mark(assign)
        return "".join(pieces)

    def value(self, sink: Sink, depth: int = 1, is_text: bool = False) -> Reading[None]:
        scanner = self._scanner
        if depth > _DEEPEST:
            raise MalformedError
        yield from scanner.run(r"\S")
        if quote := (yield from scanner.match(self._quotes)):
            yield from self._string(sink, quote[0], _AFTER_ITEM if depth else _AFTER_ARGUMENT)
        elif bracket := (yield from scanner.match(r"[\[{]")):
            closer, is_first = "]" if bracket[0] == "[" else "}", True
            sink(bracket[0])
            while (yield from self.goes_on(re.escape(closer), is_first)):
                key = f"{(yield from self.key())}: " if closer == "}" else ""
                sink(("" if is_first else ", ") + key)
                yield from self.value(sink, depth + 1)
                is_first = False
            sink(closer)
        else:
            self._word(sink, (yield from scanner.run(r"[\s,)\]}<]")), is_text)

    def _word(self, sink: Sink, word: str, is_text: bool) -> None:
        spelt = _PYTHON_CONSTANTS.get(word, word) if self._syntax.keywords or self._syntax.quote else word
        if is_text and word and spelt != "null":
            sink(as_json(word))
            return
        sink(spelt)
        if not (spelt in _CONSTANTS or (_NUMBER.fullmatch(word) and math.isfinite(float(word)))):
            raise MalformedError

    def _string(self, sink: Sink, quote: str, follower: str) -> Reading[None]:
        scanner, is_raw = self._scanner, quote == self._syntax.quote
        sink('"')
        stop = any_of(quote) if is_raw else any_of(quote, "\\")
        while found := (yield from scanner.stream(stop, lambda text: sink(escaped(text)))):
            if found[0] == "\\":
                sink((yield from self._escape()))
            elif not self._syntax.keywords or (yield from scanner.peek(follower)):
                sink('"')
                return
            else:
                sink(escaped(quote))
        raise MalformedError

    def _escape(self) -> Reading[str]:
        if found := (yield from self._scanner.match(_JSON_ESCAPE)):
            return f"\\{found[0]}"
        if not self._syntax.keywords:
            raise MalformedError
        if found := (yield from self._scanner.match(_PYTHON_ESCAPE)):
            return "'" if found[0] == "'" else json.dumps(chr(int(found[0][1:], 16)))[1:-1]
        return "\\\\"  # Python keeps a backslash that escapes nothing
