"""Rows from JSON: one value a line, or a list that is read an item at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from framework.apps.jobs.row import MAX_DEPTH, Row, as_json
from framework.apps.jobs.text import MAX_ROW_LENGTH, NOT_UTF8, is_undecoded
from framework.contract.errors import InvalidRequestError

_TOO_DEEP = "the JSON is too deep, or a number too long"
_CONTENT = re.compile(r"[^ \t\n]")
_READ_LENGTH = 1 << 16


def json_lines(lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
    for number, line in lines:
        if line.strip():
            try:
                yield _checked(number, json.loads(line), line)
            except json.JSONDecodeError as error:
                yield Row(number, problem=f"not valid JSON ({error.msg}, column {error.pos + 1})")
            except (ValueError, RecursionError):
                yield Row(number, problem=_TOO_DEEP)


def _checked(line: int, value: Any, source: str) -> Row:
    if is_undecoded(source):
        return Row(line, problem=NOT_UTF8)
    if not isinstance(value, dict | list | str):
        return Row(line, problem=f"a row is an object, a text or a list of messages, not {source.strip():.40}")
    try:
        if source.count("[") + source.count("{") > MAX_DEPTH:
            as_json(value)
    except InvalidRequestError as error:
        return Row(line, problem=str(error))
    return Row(line, value)


def json_document(text: TextIO, name: str, head: str) -> Iterator[Row]:
    """A list's items, or objects that follow one another. Past a syntax error no row can be found, so it raises."""
    reader = _Reader(text, name, head)
    if not reader.take("["):
        while reader.peek():
            yield reader.row()
        return
    while not reader.take("]"):
        yield reader.row()
        if not reader.take(",") and reader.peek() != "]":
            raise reader.error("not valid JSON (expected a comma, or the end of the list)")
    if reader.peek():
        raise reader.error("more follows the list; a .json file holds one list, and a .jsonl file one value a line")


class _Reader:
    def __init__(self, text: TextIO, name: str, head: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._line = head, 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def error(self, message: str, position: int = 0) -> InvalidRequestError:
        line = self._line + self._buffer.count("\n", self._at, position)
        return InvalidRequestError(f"{self._name}, line {line}: {message}")

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _CONTENT.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def row(self) -> Row:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                failure = self.error(f"not valid JSON ({error.msg})", error.pos)
                if not self._read_more():
                    raise failure from None
            except (ValueError, RecursionError):
                raise self.error(_TOO_DEEP) from None
            else:
                row = _checked(self._line, value, self._buffer[self._at : end])
                length = end - self._at
                if len(self._buffer) - end > 2 or not self._read_more():  # a number may go on: 1, 1e, 1e-, 1e-5
                    self._advance(self._at + length)
                    return row

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_LENGTH or not (more := self._text.read(max(held, _READ_LENGTH))):
            return False
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return True
