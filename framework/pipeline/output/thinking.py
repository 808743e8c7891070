"""Telling a model's thinking from its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Tags(NamedTuple):
    open: str
    close: str
    gap: str  # what models write between the closing tag and the answer
    lead: str = ""  # what they write before the opening tag

    @property
    def ending(self) -> str:
        """What cuts thinking short."""
        return "\n" * self.gap.startswith("\n") + self.close + self.gap


KNOWN_TAGS = (
    Tags("<think>", "</think>", "\n\n"),
    Tags("[THINK]", "[/THINK]", ""),
    Tags("<|channel>thought", "<channel|>", ""),
    Tags("◁think▷", "◁/think▷", ""),
)


@dataclass(frozen=True)
class Thinking:
    """How one request's output may think."""

    tags: Tags
    opened: bool = False  # by the prompt
    expected: bool = False  # the model is known to think, so it may do so after spaces, or before a constraint


def _held_back(text: bytes, marks: Sequence[bytes], blanks: bytes) -> int:
    """Where the end of `text` begins that could still become one of the marks, with the blanks before it."""
    starts = range(max(0, len(text) - max(map(len, marks)) + 1), len(text))
    cut = next((start for start in starts if any(mark.startswith(text[start:]) for mark in marks)), len(text))
    return len(text[:cut].rstrip(blanks))


class ThoughtSplitter:
    """Gives the same thought and answer however the output is cut into pieces."""

    def __init__(self, thinking: Thinking, stops: Sequence[str] = ()) -> None:
        self.state: Literal["undecided", "thought", "gap", "answer"] = "thought" if thinking.opened else "undecided"
        self._open, self._close, self._gap = (tag.encode() for tag in thinking.tags[:3])
        self._expected = thinking.expected
        self._stops = stops
        self._held = b""
        self._has_thought = False

    @property
    def closer_so_far(self) -> int:
        """How many bytes of the closing tag a thought ends in."""
        return len(self._held.lstrip(b"\n"))

    @property
    def gap_left(self) -> str:
        return self._gap.decode()

    def push(self, piece: bytes, last: bool = False) -> tuple[bytes, bytes]:
        """Returns what `piece` releases of the thought and of the answer."""
        text, self._held = self._held + piece, b""
        thought = b""
        if self.state == "undecided":
            text = self._decide(text, last)
        if self.state == "thought":
            thought, text = self._think(text, last)
        if self.state == "gap":
            text = self._skip_gap(text)
        return thought, text

    def _decide(self, text: bytes, last: bool) -> bytes:
        start = text.lstrip() if self._expected else text
        if start.startswith(self._open):
            self.state = "thought"
            return start[len(self._open) :]
        # A model that is not known to think must not be let past a stop string on the chance that it might.
        stops = not self._expected and any(stop.encode(errors="replace") in text for stop in self._stops)
        if self._open.startswith(start) and not (last or stops):
            self._held = text
            return b""
        self.state = "answer"
        return text

    def _think(self, text: bytes, last: bool) -> tuple[bytes, bytes]:
        thought, closed, rest = (text if self._has_thought else text.lstrip(b"\n")).partition(self._close)
        if closed or last:
            self.state = "gap" if closed else "thought"
            return thought.rstrip(b"\n"), rest
        cut = _held_back(thought, [self._close], b"\n")
        self._held, self._has_thought = thought[cut:], self._has_thought or cut > 0
        return thought[:cut], b""

    def _skip_gap(self, text: bytes) -> bytes:
        while self._gap and text[:1] == self._gap[:1]:
            text, self._gap = text[1:], self._gap[1:]
        if text:
            self.state = "answer"
        return text
