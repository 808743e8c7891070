"""Text that arrives in pieces, for parsers written as generators that yield when they need more of it.

A parser so sees the same matches however the text is cut, as long as no pattern's match could grow with more text.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")
Reading: TypeAlias = Generator[None, None, _Result]
Sink: TypeAlias = Callable[[str], object]

SPACES = r"[ \t\r\n]{0,64}+"


class MalformedError(Exception):
    """The text does not go on as its format must."""


@functools.lru_cache(512)
def compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it tells when a text ends inside a match

    return regex.compile(pattern, regex.DOTALL)


def any_of(*texts: str) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def taken(self) -> str:
        """What was matched since the last call."""
        text, self._taken = "".join(self._taken), []
        return text

    def peek(self, pattern: str) -> Reading[Any]:
        while (found := compiled(pattern).match(self._text, self._at, partial=not self.ended)) and found.partial:
            yield
        return found

    def match(self, pattern: str) -> Reading[Any]:
        if found := (yield from self.peek(pattern)):
            self._at = found.end()
            self._taken.append(found[0])
        return found

    def need(self, pattern: str) -> Reading[Any]:
        if not (found := (yield from self.match(pattern))):
            raise MalformedError
        return found

    def until(self, pattern: str, sink: Sink) -> Reading[Any]:
        """Hands `sink` the text before the next match, which stays to be taken. None if the text ends first."""
        while True:
            found = compiled(pattern).search(self._text, self._at, partial=not self.ended)
            if (end := found.start() if found else len(self._text)) > self._at:
                text, self._at = self._text[self._at : end], end
                sink(text)
            if self.ended or (found and not found.partial):
                return found
            yield

    def run(self, stop: str) -> Reading[str]:
        """Takes the text up to `stop`, or to the end."""
        pieces: list[str] = []
        yield from self.until(stop, pieces.append)
        self._taken += pieces
        return "".join(pieces)

    def stream(self, stop: str, sink: Sink) -> Reading[Any]:
        """`until`, for text that counts as taken. It takes the match too."""

        def keep(text: str) -> None:
            self._taken.append(text)
            sink(text)

        return (yield from self.match(stop)) if (yield from self.until(stop, keep)) else None

    def ends_within(self, pattern: str) -> bool:
        """Whether the text was cut inside a match. If so, the rest is dropped."""
        found = self.ended and compiled(pattern).match(self._text, self._at, partial=True)
        if is_cut := bool(found and found.partial):
            self._at = len(self._text)
        return is_cut
