"""Turns a choice's bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), keep_stop: bool = False) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._stop_starts = frozenset(stop[0] for stop in stops)
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._skipped: set[int] = set()  # the places in `_held` that only stop strings see

    @property
    def triggers(self) -> frozenset[str] | None:
        """Text without these characters would be released as it is, and change nothing. None while any is held back."""
        return None if self._held or self._decoder.getstate()[0] else self._stop_starts

    def push(self, piece: bytes, *, may_stop: bool = True, last: bool = False, skipped: str = "") -> str:
        """Returns the text that `piece` releases. A stop string that completes while `may_stop` is false is text.

        `skipped` is a special token after the piece. It is released only as part of a stop string.
        """
        checked = len(self._held)
        text = self._held + self._decoder.decode(piece, final=last)
        if skipped:
            self._skipped.update(range(len(text), len(text := text + skipped)))
        if may_stop and self._stops and (match := self._earliest_stop(text, checked)):
            start, end = match
            self.stopped_by = text[start:end]
            return self._release(text[:start]) + (self.stopped_by if self._keep_stop else "")
        cut = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[cut:]
        return self._release(text[:cut])

    def _release(self, text: str) -> str:
        if not (skipped := self._skipped):
            return text
        self._skipped = {place - len(text) for place in skipped if place >= len(text)}
        return "".join(character for place, character in enumerate(text) if place not in skipped)

    def _earliest_stop(self, text: str, checked: int) -> tuple[int, int] | None:
        found = ((text.find(stop, max(0, checked - len(stop) + 1)), len(stop)) for stop in self._stops)
        return min(((start, start + length) for start, length in found if start >= 0), default=None)

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            tail = text[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
