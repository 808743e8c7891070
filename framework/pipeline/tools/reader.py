"""Takes tool calls out of an answer as it is written."""

import itertools
import json
import re
from typing import Any

from framework.pipeline.tools.calls import Calling, CallLog
from framework.pipeline.tools.formats import ToolFormat, WrittenCall
from framework.pipeline.tools.layouts import JSON, CallLayout, Tagged, loosely
from framework.pipeline.tools.literals import LiteralReader
from framework.pipeline.tools.scanner import SPACES, MalformedError, Reading, Scanner, any_of
from framework.pipeline.tools.tagged import read_tagged

_ARGUMENT_KEYS = ('"arguments"', '"parameters"', '"args"')
_OTHER_KEYS = frozenset({'"name"', '"id"', '"type"'})
_FIRST_NAME = re.compile(r'\{\s*"name":\s*"([^"]*)"')


class CallReader:
    def __init__(self, calling: Calling, choice: int) -> None:
        self.log = CallLog(calling, choice)
        self._scanner = Scanner()
        self._reading: Reading[Any]
        if isinstance(calling.format, CallLayout):
            self._reading = _LayoutReader(calling.format, self._scanner, self.log).read()
        elif calling.format is not None:
            self._reading = _read_whole(calling.format, self._scanner, self.log)
        else:
            self._reading = self._scanner.until(any_of(), self.log.add_content)

    def push(self, text: str, last: bool) -> tuple[str, dict[str, Any]]:
        """Returns the content that `text` releases, and the message's other fields."""
        self._scanner.feed(text, last)
        next(self._reading, None)
        return self.log.release(last)


class _LayoutReader:
    def __init__(self, layout: CallLayout, scanner: Scanner, log: CallLog) -> None:
        self._layout, self._scanner, self._log = layout, scanner, log
        self._json = LiteralReader(scanner, JSON)
        before, _, after = layout.call.partition("{arguments}")
        self._head = loosely(before) if layout.head is None else layout.head
        self._tail = loosely(after) if layout.tail is None else layout.tail
        self._openers = any_of(*layout.openers)
        ending = layout.arguments.end if isinstance(layout.arguments, Tagged) else ""
        self._closers = [each for text in (after, layout.close) for each in re.findall(r"<[^<>]+>", text)[-1:]]
        self._closers = self._closers or re.findall(r"<[^<>]+>", ending)

    def read(self) -> Reading[None]:
        scanner, log = self._scanner, self._log
        is_call = self._layout.unmarked is not None and (yield from self._starts_unmarked(self._layout.unmarked))
        while is_call or (yield from scanner.until(self._openers, log.add_content)):
            is_call = False
            scanner.taken()
            try:
                yield from self._calls()
            except MalformedError:
                yield from self._skip_malformed()

    def _starts_unmarked(self, pattern: str) -> Reading[bool]:
        scanner, log = self._scanner, self._log
        yield from scanner.until(r"\S", log.add_content)
        if (yield from scanner.peek(pattern)):
            return True
        # Without an opener, a JSON object may simply be the answer.
        named = scanner.ended and (yield from scanner.peek(_FIRST_NAME.pattern))
        if named and log.offers(named[1]) and scanner.ends_within(pattern):
            log.begin(named[1])
            log.break_off("")
        return False

    def _calls(self) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        if layout.empty and (yield from scanner.match(layout.empty)):
            return
        if layout.close and not (layout.head and (yield from scanner.peek(layout.head))):
            yield from scanner.match(loosely(layout.open))
            yield from self._call()
            while not ((yield from scanner.match(close := loosely(layout.close))) or scanner.ends_within(close)):
                yield from scanner.match(loosely(layout.between))
                yield from self._call()
            return
        yield from self._call()
        while layout.again and (yield from scanner.match(layout.again)):
            yield from self._call()

    def _call(self) -> Reading[None]:
        scanner, log, syntax = self._scanner, self._log, self._layout.arguments
        name = (yield from scanner.need(self._head)).groupdict().get("name")
        if name is None:
            yield from self._named_objects()
        else:
            log.begin(name.strip())
            if isinstance(syntax, Tagged):
                yield from read_tagged(scanner, syntax, log.add_arguments, log.options_for)
            else:
                yield from LiteralReader(scanner, syntax).arguments(log.add_arguments, log.is_text)
        if not ((yield from scanner.match(self._tail)) or scanner.ends_within(self._tail)):
            raise MalformedError
        self._end()

    def _end(self) -> None:
        self._log.end()
        self._scanner.taken()

    def _named_objects(self) -> Reading[None]:
        if not (yield from self._scanner.match(rf"{SPACES}\[")):
            yield from self._named_object()
            return
        while True:
            yield from self._named_object()
            self._end()
            if not (yield from self._json.goes_on(r"\]", is_first=False)):
                return

    def _named_object(self) -> Reading[None]:
        """Arguments stream if they follow the name, as they mostly do."""
        reader, log = self._json, self._log
        held: object = {}
        is_first, is_streamed, keys = True, False, set()
        yield from reader.mark(r"\{")
        while (yield from reader.goes_on(r"\}", is_first)):
            key, is_first = (yield from reader.key()), False
            keys.add(key)
            if key in _ARGUMENT_KEYS and is_streamed:
                raise MalformedError
            if key in _ARGUMENT_KEYS and log.name and (yield from self._scanner.peek(rf"{SPACES}\{{")):
                is_streamed = True
                yield from reader.arguments(log.add_arguments)
                continue
            pieces: list[str] = []
            yield from reader.value(pieces.append)
            if key == '"name"' and log.name is None:
                log.begin(_loaded(pieces))
            elif key in _ARGUMENT_KEYS:
                held = _loaded(pieces)
        # Arguments under some other key, or beside the name, must not pass for a call that has none.
        if log.name is None or (keys.isdisjoint(_ARGUMENT_KEYS) and not keys <= _OTHER_KEYS):
            raise MalformedError
        if not is_streamed:
            log.add_whole(held)

    def _skip_malformed(self) -> Reading[None]:
        scanner, log = self._scanner, self._log
        if log.name is None:
            # Unless it is taken here, the opener of a call with no head would be found again.
            text = scanner.taken() or ((found := (yield from scanner.match(self._openers))) and found[0])
            log.break_off(text or "")
            return
        log.break_off((yield from scanner.run(any_of(*self._closers, *self._layout.openers))))
        for closer in self._closers:
            yield from scanner.match(SPACES + re.escape(closer))


def _loaded(pieces: list[str]) -> object:
    try:
        return json.loads("".join(pieces))
    except ValueError:  # an integer of thousands of digits
        raise MalformedError from None


def _read_whole(tool_format: ToolFormat, scanner: Scanner, log: CallLog) -> Reading[None]:
    """A plugin's format reads whole texts, so all from the first opener on waits for the end."""
    yield from scanner.until(r"\S", log.add_content)
    if not (yield from scanner.peek(any_of(*tool_format.first_openers))):
        yield from scanner.until(any_of(*tool_format.openers), log.add_content)
    text, after = (yield from scanner.run(any_of())), 0
    found = (call for call in (tool_format.find_calls(text) if text else ()) if call.is_sure or log.offers(call.name))
    # Calls that share one stretch of text stand or fall together.
    for (start, end), group in itertools.groupby(found, lambda call: call[:2]):
        calls = list(group)
        log.add_content(text[after:start])
        after = max(after, end)
        if not all(log.offers(call.name) for call in calls):
            log.break_off(text[start:end])
            continue
        for call in calls:
            add_written(log, call)
    log.add_content(text[after:])


def add_written(log: CallLog, call: WrittenCall) -> None:
    """A whole call of an offered tool."""
    if log.name is None:
        log.begin(call.name)
    try:
        log.add_whole(call.arguments)
        log.end()
    except MalformedError:
        log.break_off(call.arguments if isinstance(call.arguments, str) else "")
