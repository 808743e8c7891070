"""From a choice's bytes to its message: the thinking first, then the stop strings, then the tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from framework.contract.requests import RequestConfig
from framework.pipeline.output.channels import Channels, ChannelSplitter
from framework.pipeline.output.response_template import Templated, TemplateSplitter
from framework.pipeline.output.text_stream import TextStream
from framework.pipeline.output.thinking import Thinking, ThoughtSplitter
from framework.pipeline.tools.calls import Calling
from framework.pipeline.tools.reader import CallReader


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a request's output may hold besides its answer."""

    thinking: Thinking | None = None
    calling: Calling | None = None
    channels: Channels | None = None
    templated: Templated | None = None  # where only the checkpoint's response template can read it
    marks: frozenset[int] = frozenset()  # special tokens that these are told by, and so are not skipped
    constrained: bool = False
    spaced: bool = False  # its grammar allows a first space, which is no part of the text

    @property
    def keeps_first_space(self) -> bool:
        """Any other grammar counts a first token's space, so the text must have it where a tokenizer would hide it."""
        return self.constrained and not self.spaced


class MessageReader:
    def __init__(self, reply: Reply, config: RequestConfig, choice: int) -> None:
        self._thought_text = TextStream()
        self._text = TextStream(config.stop, config.include_stop_str_in_output)
        self._calls = CallReader(reply.calling, choice) if reply.calling else None
        self._is_before_space = reply.spaced
        self._thoughts: ThoughtSplitter | ChannelSplitter | TemplateSplitter | None = None
        self.thought_pieces = 0
        thinking = reply.thinking
        if reply.templated:
            self._thoughts = TemplateSplitter(
                reply.templated, self._calls.log if self._calls else None, splits=bool(thinking)
            )
        elif reply.channels:
            self._thoughts = ChannelSplitter(
                reply.channels, in_thought=bool(thinking and thinking.opened), splits=bool(thinking)
            )
        elif thinking:
            self._thoughts = ThoughtSplitter(thinking, config.stop)

    @property
    def has_calls(self) -> bool:
        """Whether a call is whole."""
        return self._calls is not None and self._calls.log.has_whole_call

    @property
    def stopped_by(self) -> str | None:
        return self._text.stopped_by

    @property
    def triggers(self) -> frozenset[str] | None:
        """Text without these characters is content, and need not be pushed. None while all of it must be."""
        return (
            self._text.triggers
            if self._thoughts is None and self._calls is None and not self._is_before_space
            else None
        )

    @property
    def _is_undecided(self) -> bool:
        return self._thoughts is not None and self._thoughts.state == "undecided"

    def note_end(self, piece: bytes) -> None:
        """Before the last push: the stop token that it leaves out."""
        if isinstance(self._thoughts, TemplateSplitter):
            self._thoughts.end_of_turn = piece.decode(errors="replace")

    def push(
        self, piece: bytes, *, may_stop: bool = True, last: bool = False, skipped: str = ""
    ) -> tuple[str, Mapping[str, Any]]:
        """Returns the content that `piece` releases, and the message's other fields. `skipped` is as in TextStream."""
        fields: dict[str, Any] = {}
        if self._is_before_space:
            piece, self._is_before_space = piece.removeprefix(b" "), False
        if self._thoughts is not None:
            was_thinking, is_text = self._thoughts.state == "thought", bool(piece)
            thought, piece = self._thoughts.push(piece, last or bool(skipped and self._is_undecided))
            self.thought_pieces += is_text and (was_thinking or self._thoughts.state == "thought")
            skipped = "" if self._thoughts.state == "thought" else skipped
            is_over = last or self._thoughts.state in ("gap", "answer")
            if thought_text := self._thought_text.push(thought, last=is_over):
                fields["reasoning_content"] = thought_text
            if self._thoughts.state == "answer":
                self._thoughts = None
        text = self._text.push(piece, may_stop=may_stop, last=last, skipped=skipped)
        if self._calls is not None:
            text, more = self._calls.push(text, last or self.stopped_by is not None)
            fields |= more
        return text, fields
