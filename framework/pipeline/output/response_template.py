"""Reads a reply as the checkpoint's `response_template` describes it, with transformers' parser."""

import codecs
import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.pipeline.output.thinking import Tags
from framework.pipeline.tools.calls import CallLog
from framework.pipeline.tools.formats import WrittenCall
from framework.pipeline.tools.layouts import as_json
from framework.pipeline.tools.reader import add_written
from framework.pipeline.tools.scanner import any_of, compiled

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LITERAL_PATTERN = re.compile(r"(?:\\[sn][*?])?((?:[^\\.^$*+?()\[\]{}|]|\\\W)+)(?:\\[sn][*?]?)?")
_JSON_NAME = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"]+)"')
_LONGEST_HEAD = 300


def _anchor(spec: Mapping[str, Any], key: str) -> str | None:
    """A template gives each anchor as a text, as several, or as a pattern."""
    if (texts := spec.get(key)) is not None:
        return any_of(*([texts] if isinstance(texts, str) else texts))
    pattern: str | None = spec.get(f"{key}_pattern")
    return pattern


def _unescaped(pattern: str) -> str:
    return re.sub(r"\\(\W)", r"\1", pattern)


class ResponseTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """Raises whatever transformers does for a template that it cannot load."""
        self._tokenizer = tokenizer
        self.parser("", ())
        self._spec = tokenizer.response_template
        self.fields: Mapping[str, Mapping[str, Any]] = self._spec["fields"]
        self.thought_field = next((name for name in THOUGHT_FIELDS if name in self.fields), None)

    def parser(self, prefix: str, tools: Sequence[Mapping[str, Any]]) -> Any:
        return self._tokenizer.get_response_parser(prefix=prefix, tools=list(tools))

    def parse(self, text: str) -> Mapping[str, Any]:
        """Empty where the text does not fit."""
        with contextlib.suppress(Exception):  # its parsers raise several kinds
            (parser := self.parser("", ())).feed(text)
            return dict(parser.finalize()[0])
        return {}

    @functools.cached_property
    def marks(self) -> list[str]:
        """Texts in which a special token must not be skipped."""
        return [_unescaped(text) for text in _texts(self.fields)]

    @property
    def tags(self) -> Tags | None:
        """Where fixed texts open and close a thought."""
        field = self.fields.get(self.thought_field or "", {})
        opener, closer = (_LITERAL_PATTERN.fullmatch(_anchor(field, key) or "") for key in ("open", "close"))
        return Tags(_unescaped(opener[1]).strip(), _unescaped(closer[1]).strip(), "\n\n") if opener and closer else None

    def begun(self, prompt: str) -> str:
        """What the prompt has of the reply."""
        starts = [found.end() for found in compiled(_anchor(self._spec, "start_anchor")).finditer(prompt)]
        return prompt[starts[-1] :] if starts else ""


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping | list):
        return [text for each in (value.values() if isinstance(value, Mapping) else value) for text in _texts(each)]
    return [value] if isinstance(value, str) else []


@dataclass(frozen=True)
class Templated:
    """How one request's output is read by a response template."""

    template: ResponseTemplate
    begun: str
    tools: Sequence[Mapping[str, Any]]


class TemplateSplitter:
    """Gives calls straight to the log. Their names stream where they can be told, and their arguments come whole."""

    def __init__(self, reading: Templated, log: CallLog | None, *, splits: bool) -> None:
        self.state = "text"  # never "answer", since another thought may come
        self.end_of_turn = ""  # the token that ended the choice, which is hidden, but may be what closes a call
        self._reading, self._log, self._splits = reading, log, splits
        self._calls = reading.template.fields.get("tool_calls", {})
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._thought = self._answer = self._newlines = ""
        self._unread = ""  # since the last text that was released
        self._body: str | None = None  # of the open call
        self._is_at_start = False  # of a region that follows a mark
        try:
            self._parser = reading.template.parser(reading.begun, reading.tools)
        except Exception:  # the prompt ends in a call that is malformed
            self._parser = reading.template.parser("", reading.tools)

    def push(self, piece: bytes, last: bool = False) -> tuple[bytes, bytes]:
        """Returns what `piece` releases of the thought and of the answer."""
        for character in self._decoder.decode(piece, final=last):  # so that a malformed call loses nothing around it
            self._feed(character)
        if last:
            self._finish()
        released = self._thought.encode(), self._answer.encode()
        self._thought = self._answer = ""
        return released

    def _feed(self, character: str) -> None:
        self._unread += character
        try:
            events = self._parser.feed(character)
        except Exception:  # its parsers raise several kinds
            closer = self._closer()
            rest = self._unread[closer.end() :] if closer else ""
            self._unread = self._unread.removesuffix(rest)
            self._break_off()
            self._parser = self._reading.template.parser("", self._reading.tools)
            for each in rest:
                self._feed(each)
            return
        for event in events:
            self._take(event)

    def _finish(self) -> None:
        pattern = _anchor(self._calls, "close")
        is_open = self._body is not None and not self._closer()
        if is_open and pattern and compiled(pattern).search(self._unread + self.end_of_turn, 1):
            for character in self.end_of_turn:
                self._feed(character)
        # Only JSON shows by itself that it is whole.
        is_cut = self._body is not None and self._calls.get("content") != "json" and not self._closer()
        events = []
        if not (is_cut and _anchor(self._calls, "close")):
            with contextlib.suppress(Exception):
                events = self._parser.finalize()[1]
        for event in events:
            self._take(event)
        if self._body is not None:
            self._break_off()

    def _closer(self) -> Any:
        pattern = _anchor(self._calls, "close")
        return compiled(pattern).search(self._unread, 1) if pattern and self._body is not None else None

    def _take(self, event: Mapping[str, Any]) -> None:
        if event["field"] == "tool_calls":
            self._take_call(event)
        elif event["type"] == "region_chunk":
            self._unread = self._unread.partition(event["text"])[2]
            self._add(event["text"], is_thought=event["field"] == self._reading.template.thought_field)
        elif event["type"] == "region_close" or _anchor(self._reading.template.fields[event["field"]], "open"):
            self._is_at_start, self._newlines = True, ""

    def _add(self, text: str, *, is_thought: bool) -> None:
        self.state = "thought" if is_thought and self._splits else "text"
        if self._is_at_start:
            text = text.lstrip("\n")
            self._is_at_start = not text
        if is_thought and self._splits:
            text = self._newlines + text
            self._thought += text.rstrip("\n")
            self._newlines = text[len(text.rstrip("\n")) :]
        else:
            self._answer += text

    def _take_call(self, event: Mapping[str, Any]) -> None:
        if event["type"] == "region_open":
            self._body, self.state = "", "text"
            if opened := compiled(_anchor(self._calls, "open") or "").search(self._unread):
                self._unread = self._unread[opened.start() :]
                self._begin(opened.groupdict().get("name"))
        elif event["type"] == "region_chunk":
            self._body = (self._body or "") + event["text"]
            if len(self._body) < _LONGEST_HEAD and (named := _JSON_NAME.match(self._body)):
                self._begin(named[1])
        else:
            self._end_calls(event["value"])

    def _begin(self, name: object) -> None:
        if self._log is not None and self._log.name is None and self._log.offers(name):
            self._log.begin(name)

    def _end_calls(self, value: Any) -> None:
        calls: list[Any] = [each.get("function", each) if isinstance(each, dict) else {} for each in _listed(value)]
        log = self._log
        if (
            log is None
            or not calls
            or not all(isinstance(each, dict) and log.offers(each.get("name")) for each in calls)
        ):
            self._break_off()
            return
        for call in calls:
            self._begin(call["name"])
            arguments = call.get("arguments", {})
            if isinstance(arguments, dict):  # a template may have guessed that "7" is a number
                arguments = {
                    key: as_json(each) if isinstance(each, int | float) and log.is_text(key) else each
                    for key, each in arguments.items()
                }
            add_written(log, WrittenCall(0, 0, call["name"], arguments))
        self._body, self._unread = (
            None,
            self._unread[closer.end() if (closer := self._closer()) else len(self._unread) :],
        )

    def _break_off(self) -> None:
        is_named = self._log is not None and self._log.name is not None
        if self._log is not None:
            self._log.break_off(self._body or "" if is_named else "")
        self._answer += "" if is_named else self._unread
        self._body, self._unread = None, ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
