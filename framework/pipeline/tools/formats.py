"""The interface by which a plugin adds a way in which models write tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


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
