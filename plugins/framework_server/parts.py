"""A reply as typed parts that open, grow and close. The three chat APIs each write these events in their own format."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from framework import ChatMessage, DeltaMessage, ToolCall

PartKind: TypeAlias = Literal["thinking", "text", "call"]


@dataclass(eq=False)
class Part:
    kind: PartKind
    index: int = -1  # among the reply's parts, once it has opened
    deltas: list[str] = field(default_factory=list)  # of the text, or of a call's JSON arguments
    # The rest is for a call.
    call_index: int = 0
    call_id: str = ""
    name: str = ""
    extras: dict[str, Any] = field(default_factory=dict)  # a provider's own fields, such as a thought's signature

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    @property
    def is_broken(self) -> bool:
        """Whether it is a call whose arguments so far are not a JSON object."""
        if self.kind != "call":
            return False
        try:
            return not isinstance(json.loads(self.text), dict)
        except (ValueError, RecursionError):
            return True


class PartEvent(NamedTuple):
    action: Literal["open", "delta", "close"]
    part: Part
    delta: str = ""


class PartStream:
    """For one choice. It takes the engine's deltas, or a whole message as if it were the only one.

    A part closes when the next opens. Only a call whose arguments are unfinished stays open until the end, since a
    server behind the engine may interleave its calls.
    """

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.malformed = False
        self._open: list[Part] = []
        self._calls: dict[int, Part] = {}

    def push(self, message: ChatMessage | DeltaMessage) -> Iterator[PartEvent]:
        self.malformed = self.malformed or bool(message.malformed_tool_call)
        if message.reasoning_content:
            yield from self._write("thinking", message.reasoning_content)
        if message.content:
            yield from self._write("text", message.content)
        for position, call in enumerate(message.tool_calls or ()):
            yield from self._write_call(position if call.index is None else call.index, call)

    def open_empty_text(self) -> Iterator[PartEvent]:
        return self._begin(Part("text"))

    def finish(self) -> Iterator[PartEvent]:
        while self._open:
            yield PartEvent("close", self._open.pop(0))

    def _write(self, kind: PartKind, text: str) -> Iterator[PartEvent]:
        if not self.parts or self.parts[-1].kind != kind:
            yield from self._begin(Part(kind))
        self.parts[-1].deltas.append(text)
        yield PartEvent("delta", self.parts[-1], text)

    def _write_call(self, index: int, call: ToolCall) -> Iterator[PartEvent]:
        part = self._calls.setdefault(index, Part("call", call_index=len(self._calls)))
        name, arguments = (call.function.name, call.function.arguments) if call.function else (None, None)
        part.call_id = part.call_id or call.id or ""
        part.extras |= call.model_extra or {}
        if part.index < 0 and name:
            part.name, part.call_id = name, part.call_id or f"call_{uuid.uuid4().hex[:24]}"
            arguments, part.deltas = part.text + (arguments or ""), []
            yield from self._begin(part)
        if arguments and (part.index < 0 or part in self._open):  # only spaces can follow a whole object
            part.deltas.append(arguments)
            if part.index >= 0:
                yield PartEvent("delta", part, arguments)

    def _begin(self, part: Part) -> Iterator[PartEvent]:
        if self._open and self._open[-1] is self.parts[-1] and not self._open[-1].is_broken:
            yield PartEvent("close", self._open.pop())
        part.index = len(self.parts)
        self.parts.append(part)
        self._open.append(part)
        yield PartEvent("open", part)
