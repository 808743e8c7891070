"""Replies that are a series of messages, each with a header that says whether it is thinking, text or a call."""

import re
from dataclasses import dataclass

from framework.pipeline.output.thinking import Tags
from framework.pipeline.tools.scanner import SPACES, Reading, Scanner, any_of


@dataclass(frozen=True, kw_only=True)
class Channels:
    name: str  # of the format of its calls
    tags: Tags  # a thought's header, its end, and the start of the next message
    ends: tuple[str, ...]  # of a message
    header: str  # a pattern for any header
    call_header: str  # patterns that are searched for in a header
    thought_header: str
    answer: str  # the header of the answer
    preamble: str  # the header of text before a call
    last_end: str = ""  # what ends the last message, if no EOS token does
    other_marks: str = ""

    @property
    def start(self) -> str:
        return self.tags.gap

    @property
    def marks(self) -> tuple[str, ...]:
        return (self.tags.open, self.start, self.answer, self.other_marks, *self.ends)


KNOWN_CHANNELS = (
    Channels(
        name="gpt-oss",
        tags=Tags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
        ends=("<|end|>", "<|call|>", "<|return|>"),
        header=rf"{SPACES}(?:to=[^<]{{1,300}})?<\|channel\|>.{{0,400}}?<\|message\|>",
        call_header="to=",
        thought_header="analysis",
        answer="<|channel|>final<|message|>",
        preamble="<|channel|>commentary<|message|>",
        other_marks="<|constrain|>",
    ),
    Channels(
        name="muse",
        tags=Tags("to=self<|message|>", "<|eom|>", "<|start|>assistant", lead=" "),
        ends=("<|eom|>", "<|eot|>"),
        header=rf"{SPACES}(?:to=[^<]{{1,300}})?<\|message\|>",
        call_header="to=(?!(?:self|user|commentary)<)",
        thought_header="to=self<",
        answer=" to=user<|message|>",
        preamble=" to=commentary<|message|>",
    ),
    Channels(
        name="inkling",
        tags=Tags("<|content_thinking|>", "<|end_message|>", "<|message_model|>"),
        ends=("<|end_message|>", "<|content_model_end_sampling|>"),
        header=r"[^<\s]{0,256}<\|content_(?:text|thinking|invoke_tool_json)\|>",
        call_header=r"invoke_tool_json\|>",
        thought_header=r"thinking\|>",
        answer="<|content_text|>",
        preamble="<|content_text|>",
        last_end="<|end_message|>",
        other_marks="<|content_invoke_tool_json|>",
    ),
)


class ChannelSplitter:
    """Drops the headers, but for a call's: that stays in the answer, for the reader of calls."""

    def __init__(self, channels: Channels, *, in_thought: bool, splits: bool) -> None:
        self.state = "thought" if in_thought else "text"  # never "answer", since another thought may come
        self._channels = channels
        self._scanner = Scanner()
        self._answer = _Messages()
        self._thought = _Messages() if splits else self._answer
        self._reading = self._read(in_thought)

    def push(self, piece: bytes, last: bool = False) -> tuple[bytes, bytes]:
        """Returns what `piece` releases of the thought and of the answer."""
        self._scanner.feed(piece.decode("latin-1"), last)  # the marks are ASCII, and a piece may end in mid-character
        next(self._reading, None)
        answer = self._answer.release()
        return self._thought.release(), answer

    def _read(self, in_thought: bool) -> Reading[None]:
        channels, scanner = self._channels, self._scanner
        start, ends = SPACES + re.escape(channels.start), any_of(*channels.ends)
        while True:
            started = yield from scanner.match(start)
            header = None if in_thought else (yield from scanner.match(channels.header))
            if header is None and not in_thought:
                is_marked = started or (yield from scanner.peek(rf"{SPACES}(?:to=|<\|)"))
                if is_marked and scanner.ends_within(channels.header):
                    return
            if header and re.search(channels.call_header, header[0]):
                messages = self._answer
                messages.begin(is_call=True)
                messages.add(channels.start + header[0])
            else:
                is_thought = in_thought or (header and re.search(channels.thought_header, header[0]))
                messages = self._thought if is_thought else self._answer
                messages.begin(is_call=False)
            in_thought, self.state = False, "text" if messages is self._answer else "thought"
            if not (yield from scanner.until(ends, messages.add)):
                return
            yield from scanner.match(ends)
            scanner.taken()
            self.state = "text"
            if not (yield from scanner.peek(start)) and scanner.ends_within(start):
                return


class _Messages:
    """The messages of one kind, with a blank line between two that have text."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._has_text = self._is_call = self._needs_gap = False

    def begin(self, *, is_call: bool) -> None:
        self._is_call, self._needs_gap = is_call, self._has_text and not is_call

    def add(self, text: str) -> None:
        self._pieces.append("\n\n" + text if self._needs_gap else text)
        self._has_text |= not self._is_call
        self._needs_gap = False

    def release(self) -> bytes:
        text, self._pieces = "".join(self._pieces), []
        return text.encode("latin-1")
