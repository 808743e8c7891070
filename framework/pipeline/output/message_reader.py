"""From a choice's bytes to its message: the thinking first, then the stop strings, then the tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from framework.contract.requests import RequestConfig
from framework.pipeline.output.text_stream import TextStream
from framework.pipeline.output.thinking import Thinking, ThoughtSplitter
from framework.pipeline.tools.reader import Calling, CallReader


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a request's output may hold besides its answer."""

    thinking: Thinking | None = None
    calling: Calling | None = None
    marks: frozenset[int] = frozenset()  # special tokens that these are told by, and so are not skipped
    constrained: bool = False
    spaced: bool = False  # its grammar allows a first space, which is no part of the text

    @property
    def keeps_first_space(self) -> bool:
        """Any other grammar counts a first token's space, so the text must have it where a tokenizer would hide it."""
        return self.constrained and not self.spaced


class MessageReader:
    def __init__(self, reply: Reply, config: RequestConfig, choice: int) -> None:
        self._thoughts = ThoughtSplitter(reply.thinking, config.stop) if reply.thinking else None
        self._thought_text = TextStream()
        self._text = TextStream(config.stop, config.include_stop_str_in_output)
        self._calls = CallReader(reply.calling, choice) if reply.calling else None
        self._is_before_space = reply.spaced
        self.has_calls = False

    @property
    def stopped_by(self) -> str | None:
        return self._text.stopped_by

    @property
    def triggers(self) -> frozenset[str] | None:
        """Text without these characters is content, and need not be pushed. None while all of it must be."""
        return self._text.triggers if self._thoughts is self._calls is None and not self._is_before_space else None

    @property
    def _is_undecided(self) -> bool:
        return self._thoughts is not None and self._thoughts.state == "undecided"

    def push(
        self, piece: bytes, *, may_stop: bool = True, last: bool = False, skipped: str = ""
    ) -> tuple[str, Mapping[str, Any]]:
        """Returns the content that `piece` releases, and the message's other fields. `skipped` is as in TextStream."""
        fields: dict[str, Any] = {}
        if self._is_before_space:
            piece, self._is_before_space = piece.removeprefix(b" "), False
        if self._thoughts is not None:
            thought, piece = self._thoughts.push(piece, last or bool(skipped and self._is_undecided))
            skipped = "" if self._thoughts.state == "thought" else skipped
            is_over = last or self._thoughts.state in ("gap", "answer")
            if thought_text := self._thought_text.push(thought, last=is_over):
                fields["reasoning_content"] = thought_text
            if self._thoughts.state == "answer":
                self._thoughts = None
        text = self._text.push(piece, may_stop=may_stop, last=last, skipped=skipped)
        if self._calls is not None:
            text = self._calls.push(text)
            if last or self.stopped_by is not None:
                rest, more = self._calls.finish()
                text, fields, self.has_calls = text + rest, fields | more, "tool_calls" in more
        return text, fields
