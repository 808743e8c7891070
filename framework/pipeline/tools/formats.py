"""The ways in which models write tool calls."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from framework.contract.errors import InvalidRequestError, unknown_name
from framework.plugins.discovery import registered


class WrittenCall(NamedTuple):
    """Where a call stands in the text, and what it says. With no name, it could not be read."""

    start: int
    end: int
    name: Any = None
    arguments: Any = None
    is_sure: bool = True  # if not, it is plain content unless it names an offered tool


class ToolFormat(ABC):
    """A format reads whole texts only. Streaming, and checking the names and arguments, are done for it."""

    name: str
    openers: tuple[str, ...]  # text from the first of these on is held back, and then given to `find_calls`
    first_openers: tuple[str, ...] = ()  # the same, but only at the start of the answer
    marks: tuple[str, ...] = ()  # special tokens that it needs to see, besides the openers

    @abstractmethod
    def suits(self, chat_template: str) -> bool:
        """Whether a model with this template writes this format."""

    @abstractmethod
    def find_calls(self, text: str) -> Iterator[WrittenCall]:
        """In order. `text` starts with an opener; what lies between the calls is the message's content."""

    @abstractmethod
    def grammar(self, tools: Mapping[str, Any], parallel: bool, embed: "Embed") -> str:
        """The body of a Lark rule for one call or, if `parallel`, several. `tools` has each name's parameters."""


Embed = Callable[[Any], str]  # words a text, a special token or a JSON schema for a Lark rule

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that follows `start` and where it ends, or None and `start`."""
    try:
        return _DECODER.raw_decode(text, _after_space(text, start))
    except (ValueError, RecursionError):
        return None, start


def _after_space(text: str, start: int) -> int:
    return match.end() if (match := _SPACE.match(text, start)) else start


def _call(start: int, end: int, value: Any) -> WrittenCall:
    if not isinstance(value, dict):
        return WrittenCall(start, end)
    return WrittenCall(start, end, value.get("name"), value.get("arguments", value.get("parameters", {})))


def _next(text: str, mark: str, start: int) -> int:
    return at if (at := text.find(mark, start)) >= 0 else len(text)


def _named_objects(tools: Mapping[str, Any], key: str, embed: Embed) -> str:
    """Each schema stays the root of its own grammar, where its `$ref`s resolve."""
    heads = {name: f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": ' for name in tools}
    calls = [f"{embed(heads[name])} {embed(schema)}" for name, schema in tools.items()]
    return f"({' | '.join(calls)}) {embed('}')}"


def _repeated(call: str, separator: str, parallel: bool) -> str:
    return f"{call} ({separator} {call})*" if parallel else call


class Hermes(ToolFormat):
    name = "hermes"
    openers = ("<tool_call>",)
    marks = ("</tool_call>",)

    def suits(self, chat_template: str) -> bool:
        # Qwen3-Coder and GLM put XML between the same tags.
        return "<tool_call>" in chat_template and not re.search("<function=|<arg_key>", chat_template)

    def find_calls(self, text: str) -> Iterator[WrittenCall]:
        (opener,), (closer,), start = self.openers, self.marks, 0
        while start < len(text):
            value, end = _json_at(text, start + len(opener))
            end = _after_space(text, end)
            if text.startswith(closer, end):
                end += len(closer)
            elif end < len(text):
                value, end = None, min(_next(text, closer, end) + len(closer), _next(text, opener, end))
            yield _call(start, end, value)
            start = _next(text, opener, end)

    def grammar(self, tools: Mapping[str, Any], parallel: bool, embed: Embed) -> str:
        line = embed("\n")
        call = [embed(*self.openers), line, _named_objects(tools, "arguments", embed), line, embed(*self.marks)]
        return _repeated(" ".join(call), line, parallel)


class Llama3(ToolFormat):
    name = "llama3"
    openers = ("<|python_tag|>",)
    first_openers = ("{",)
    _SEPARATOR = re.compile(r"\s*;?\s*(?=\{)")
    _LIKE_A_CALL = re.compile(r'\{\s*("type":\s*"function"|"name":\s*"[^"]*",\s*"(parameters|arguments)")')
    _CUT_AFTER_NAME = re.compile(r'\{\s*"name":\s*"([^"]*)"(,\s*("\w*)?)?')

    def suits(self, chat_template: str) -> bool:
        return "<|start_header_id|>" in chat_template and "ipython" in chat_template

    def find_calls(self, text: str) -> Iterator[WrittenCall]:
        (tag,) = self.openers
        # Without the tag, a JSON object may simply be the answer.
        if cut := self._CUT_AFTER_NAME.fullmatch(text):
            yield WrittenCall(0, len(text), cut[1], is_sure=False)
            return
        start = 0 if self._LIKE_A_CALL.match(text) else _next(text, tag, 0)
        while start < len(text):
            value, end = _json_at(text, start + len(tag) * text.startswith(tag, start))
            more = None if value is None else self._SEPARATOR.match(text, end)
            end = more.end() if more else _next(text, tag, start + 1) if value is None else end
            yield _call(start, end, value)
            start = end if more else _next(text, tag, end)

    def grammar(self, tools: Mapping[str, Any], parallel: bool, embed: Embed) -> str:
        return _named_objects(tools, "parameters", embed)  # its template takes back one call to a message


class Mistral(ToolFormat):
    """Reads both of Mistral's forms: a JSON list, and from its tokenizer's version 11 on, a name and its arguments."""

    name = "mistral"
    openers = ("[TOOL_CALLS]",)
    marks = ("[ARGS]", "[CALL_ID]")
    _NAMED = re.compile(r"\s*([^\s\[{][^\[{]*)(\[CALL_ID\]\w*)?(\[ARGS\])?")

    def suits(self, chat_template: str) -> bool:
        return "[TOOL_CALLS]" in chat_template and "[ARGS]" not in chat_template

    def find_calls(self, text: str) -> Iterator[WrittenCall]:
        (opener,), start = self.openers, 0
        while start < len(text):
            named = self._NAMED.match(text, start + len(opener))
            value, end = _json_at(text, named.end() if named else start + len(opener))
            if named and value is not None:
                yield WrittenCall(start, end, named[1].rstrip(), value)
            elif value and isinstance(value, list):
                yield from (_call(start, end, each) for each in value)
            else:
                yield WrittenCall(start, end := _next(text, opener, start + 1))
            start = _next(text, opener, end)

    def grammar(self, tools: Mapping[str, Any], parallel: bool, embed: Embed) -> str:
        calls = _repeated(_named_objects(tools, "arguments", embed), embed(", "), parallel)
        return f"{embed(*self.openers)} {embed(' ')}? {embed('[')} {calls} {embed(']')}"


class MistralNamed(Mistral):
    name = "mistral-v11"

    def suits(self, chat_template: str) -> bool:
        return "[TOOL_CALLS]" in chat_template and "[ARGS]" in chat_template

    def grammar(self, tools: Mapping[str, Any], parallel: bool, embed: Embed) -> str:
        between = (
            f"({embed('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {embed('[ARGS]')}"  # version 11 writes an id, and 13 none
        )
        calls = " | ".join(f"{embed(name)} {between} {embed(schema)}" for name, schema in tools.items())
        return f"({embed(*self.openers)} ({calls})){'+' * parallel}"


def find_format(name: str | None, chat_template: str) -> ToolFormat | None:
    """The one that is named, or else the one that suits the template. Plugins' formats are tried first."""
    formats = [*registered("register_tool_formats", ToolFormat), Hermes(), Llama3(), Mistral(), MistralNamed()]  # type: ignore[type-abstract]
    found = next((each for each in formats if (each.name == name if name else each.suits(chat_template))), None)
    if name and found is None:
        raise InvalidRequestError(unknown_name("tool_format", name, [each.name for each in formats]))
    return found
