"""A format of tool calls as data. Its reader, its grammar and its writer all work from this.

The texts are as a chat template writes them. `{newline}` is a line break that some models of the family leave out,
and `{space}` such a space. A reader takes any spacing between the marks.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.pipeline.tools.scanner import SPACES

NAME = r'(?P<name>[^<>\[\]{}()"\r\n]{1,256}+)(?=[<>\[\]{}()"\r\n])'
PLACEHOLDER = re.compile(r"\{(name|quoted_name|id|index|key|is_string|newline|space|text)\}")
_READ_AS = {"name": NAME, "key": r'(?P<key>[^<>"\r\n]{1,256}+)', "is_string": "(?P<is_string>true|false)"}


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments whose spelling shows their types: JSON, or a relative of it."""

    keywords: bool = False  # Python's `(key=value)`, whose values may be Python's or JSON's
    quote: str | None = None  # a mark around strings, in which nothing is escaped; keys are then bare
    compact: bool = False  # JSON with no spaces


@dataclass(frozen=True, kw_only=True)
class Tagged:
    """Each argument as raw text between tags, so that only the tool's schema tells its type."""

    open: str  # with {key}, and perhaps {is_string}
    close: str
    after: str
    end: str  # follows the last argument


JSON = Literals()


@dataclass(frozen=True, kw_only=True)
class CallLayout:
    name: str
    signs: tuple[str, ...] = ()  # patterns that the chat template of such a model has, all of them
    openers: tuple[str, ...]  # calls begin at any of these; the first begins `open`, or else `call`
    call: str  # with {name} or {quoted_name}, and {arguments}
    other_calls: tuple[str, ...] = ()  # spellings that a grammar also allows
    arguments: Literals | Tagged = JSON
    open: str = ""  # before the first call
    between: str = ""
    close: str = ""  # after the last call
    lead: str = ""  # what may come before a forced call
    parallel: bool = True  # whether its template takes back several calls in one message
    call_id: str | None = None  # the form of the ids in a history, where its template writes them in place of names
    needs_tool_prompt: bool = False  # its templates leave listing the tools to the system message
    # Patterns for what the texts above do not cover. A `head` that finds no name is followed by JSON that has one.
    head: str | None = None
    tail: str | None = None
    again: str | None = None  # another call follows, with no opener
    empty: str | None = None  # an empty list of calls, where that is how the model declines
    unmarked: str | None = None  # an answer that starts so is a call, with no opener

    def suits(self, chat_template: str) -> bool:
        return all(re.search(sign, chat_template) for sign in self.signs)

    @property
    def marks(self) -> tuple[str, ...]:
        """Texts in which a special token must not be skipped."""
        syntax = self.arguments
        inner = (syntax.open, syntax.close, syntax.end) if isinstance(syntax, Tagged) else (syntax.quote or "",)
        return (*self.openers, self.open, self.call, *self.other_calls, self.between, self.close, *inner)

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        before, _, after = self.call.partition("{arguments}")
        written = [
            filled(before, name=name, quoted_name=as_json(name), index=str(index))
            + _arguments(self.arguments, arguments)
            + filled(after)
            for index, (name, arguments) in enumerate(calls)
        ]
        return filled(self.open) + filled(self.between).join(written) + filled(self.close)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def filled(text: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[1], ""), text)


@functools.lru_cache(256)
def loosely(text: str) -> str:
    """A pattern that reads `text`, with any spacing before it and between its marks."""
    words = re.split(r"\s+|(?<=[>\]])(?=[<\[])", text.replace("{newline}", "\n").replace("{space}", " ").strip())
    patterns = (
        "".join(_READ_AS[part] if odd % 2 else re.escape(part) for odd, part in enumerate(PLACEHOLDER.split(word)))
        for word in words
    )
    return "".join(SPACES + each for each in patterns if each)


def _arguments(syntax: Literals | Tagged, arguments: Mapping[str, Any]) -> str:
    if isinstance(syntax, Tagged):
        each = (
            filled(syntax.open, key=key, is_string=as_json(isinstance(value, str)))
            + (value if isinstance(value, str) else as_json(value))
            + filled(syntax.close + syntax.after)
            for key, value in arguments.items()
        )
        return "".join(each) + filled(syntax.end)
    if syntax.keywords:
        return f"({', '.join(f'{key}={as_json(value)}' for key, value in arguments.items())})"
    return with_quote(arguments, syntax.quote) if syntax.quote else as_json(arguments)


def with_quote(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{with_quote(each, quote)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(with_quote(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else as_json(value)
