"""A thinking budget, and a constraint that holds only after the thinking, on a server that has neither.

The model thinks freely in one request. A second one continues from those very ids, under the constraint.
"""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Callable
from typing import TypeAlias

from framework import UnsupportedError
from framework.backend import PreparedRequest, ThoughtSplitter, Token, Vocabulary
from framework_remote.relay.types import ChildRequest, OutputDelta

Generate: TypeAlias = Callable[[ChildRequest], AsyncGenerator[OutputDelta]]

# No server scores the tokens that are put in here, and the second request would count the thinking as prompt.
_NEEDS_ONE_REQUEST = ("logprobs", "best_of", "presence_penalty", "frequency_penalty")


def has_thinking_phase(request: PreparedRequest) -> bool:
    is_limited = request.reply.constrained or request.config.thinking_token_budget is not None
    return is_limited and request.reply.thinking is not None and request.answers_in_ids


def require_two_phases(request: PreparedRequest) -> None:
    used = {name: getattr(request.config, name) for name in _NEEDS_ONE_REQUEST}
    used |= {"prompt_logprobs": request.config.prompt_logprobs is not None, "images": request.source.images}
    for name in filter(used.get, used):
        raise UnsupportedError(
            f"this backend cannot do {name} with a thinking budget, or with a constraint after thinking; "
            "native and transformers can"
        )


class _ThinkingPhase:
    """Reads the first request's tokens, up to where the second must take over."""

    def __init__(self, child: ChildRequest, vocabulary: Vocabulary) -> None:
        if (thinking := child.request.reply.thinking) is None:
            raise TypeError("a request that cannot think has no thinking phase")
        self.tokens: list[Token] = []
        self.is_over = False
        self._child, self._vocabulary, self._tags = child, vocabulary, thinking.tags
        self._splitter = ThoughtSplitter(thinking)
        self._budget = child.request.config.thinking_token_budget
        channels = child.request.reply.channels
        self._header = channels.answer if channels and child.constraint else ""  # a server's constraint allows none
        self._text = bytearray()
        self._spent = 0
        self._end_if_spent()

    @property
    def is_tentative(self) -> bool:
        """Whether the tokens so far may yet prove to be an answer, and so one that the constraint has not held."""
        return self._child.constraint is not None and self._splitter.state == "undecided" and not self.is_over

    def add(self, token: Token) -> None:
        was_thinking, is_constrained = self._splitter.state == "thought", self._child.constraint is not None
        if token.id in self._child.request.stop_ids:
            if not is_constrained:
                return self.tokens.append(token)
            return self._end(self._tags.ending) if was_thinking else self.discard()
        piece, start = self._vocabulary.piece(token.id, self._vocabulary.mid_text), len(self._text)
        self._text += piece
        self._spent += was_thinking
        self._splitter.push(piece)
        self.tokens.append(token)
        if not is_constrained or self._splitter.state in ("undecided", "thought"):
            return self._end_if_spent()
        if not was_thinking:
            return self.discard()
        closer = self._tags.close.encode()
        end = self._text.index(closer) + len(closer)
        if end == len(self._text):
            return self._end(self._tags.gap)
        self.tokens.pop()  # it runs on past the closing tag
        self._end(self._text[start:end].decode(errors="ignore") + self._tags.gap)

    def discard(self) -> None:
        self.tokens = []
        self._end("")

    def _end_if_spent(self) -> None:
        if self._splitter.state == "thought" and self._budget is not None and self._spent >= self._budget:
            self._end(self._tags.ending)

    def _end(self, text: str) -> None:
        self.tokens += map(Token, self._vocabulary.spell(text + self._header, special_tokens=True))
        self.is_over = True


async def in_two_phases(ask: Generate, child: ChildRequest, vocabulary: Vocabulary) -> AsyncGenerator[OutputDelta]:
    """As if it were one reply. `child` must stream, since hanging up is what ends the thinking."""
    request, thought, sent = child.request, _ThinkingPhase(child, vocabulary), 0
    if not thought.is_over:
        async with contextlib.aclosing(ask(dataclasses.replace(child, constraint=None))) as deltas:
            async for delta in deltas:
                for token in delta.tokens:
                    if not thought.is_over:
                        thought.add(token)
                if delta.finish and thought.is_tentative:
                    thought.discard()
                if thought.is_over:
                    yield OutputDelta(prompt_tokens=delta.prompt_tokens, extra=delta.extra)
                    break
                if not thought.is_tentative:
                    yield dataclasses.replace(delta, tokens=thought.tokens[sent:])
                    sent = len(thought.tokens)
            else:
                return
    written = thought.tokens[: request.max_tokens]
    is_full = len(written) == request.max_tokens
    yield OutputDelta(tokens=written[sent:], finish="length" if is_full else None, completion_tokens=len(written))
    if not is_full:
        async with contextlib.aclosing(ask(_continuing(child, written))) as deltas:
            counted = len(written)
            async for delta in deltas:
                counted += len(delta.tokens)
                yield dataclasses.replace(
                    delta,
                    prompt_tokens=delta.prompt_tokens and delta.prompt_tokens - len(written),
                    completion_tokens=len(written) + own if (own := delta.completion_tokens) else counted,
                    cached_tokens=None,
                )


def _continuing(child: ChildRequest, written: list[Token]) -> ChildRequest:
    request = child.request
    lengths = {
        "max_tokens": request.max_tokens - len(written),
        "min_tokens": max(request.config.min_tokens - len(written), 0),
    }
    rest = dataclasses.replace(
        request,
        prompt_token_ids=[*request.prompt_token_ids, *(token.id for token in written)],
        prompt_text=None,
        config=request.config.model_copy(update=lengths),
    )
    return dataclasses.replace(child, request=rest, after_thinking=True)
