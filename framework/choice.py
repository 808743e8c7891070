"""One choice as it grows: its tokens, its text, and the rules that end it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from framework.preparation import PreparedRequest
from framework.responses import ChoiceLogprobs, FinishReason, TokenLogprob, TopLogprob
from framework.text_stream import TextStream
from framework.vocabulary import CONTEXT_TOKENS, Vocabulary


class Token(NamedTuple):
    """What a backend produces. `logprob` and `top` are read only where the request asked for them."""

    id: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()


class Choice:
    def __init__(self, index: int, request: PreparedRequest, vocabulary: Vocabulary) -> None:
        self.index = index
        self.tokens: list[Token] = []
        self.texts: list[str] = []  # what each token released
        self.finish_reason: FinishReason | None = None
        self.first_token_time = self.last_token_time = 0.0
        self._stop_reason: str | int | None = None
        self._request = request
        self._vocabulary = vocabulary
        self._text = TextStream(request.config.stop, request.config.include_stop_str_in_output)

    def add(self, token: Token) -> None:
        request, config = self._request, self._request.config
        position = len(self.tokens)
        may_stop = position >= config.min_tokens
        is_stop = may_stop and token.id in request.stop_ids
        is_last = is_stop or position + 1 == request.max_tokens
        hidden = (is_stop and not config.include_stop_str_in_output) or (
            config.skip_special_tokens and token.id in self._vocabulary.special_ids
        )
        piece = b"" if hidden else self._piece(token.id, position)
        self.texts.append(self._text.push(piece, may_stop=may_stop, last=is_last))
        self.tokens.append(token)
        self.last_token_time = time.perf_counter()
        if position == 0:
            self.first_token_time = self.last_token_time

        if self._text.stopped_by is not None:
            self.finish_reason, self._stop_reason = "stop", self._text.stopped_by
        elif is_stop:
            self.finish_reason, self._stop_reason = "stop", token.id if token.id in config.stop_token_ids else None
        elif is_last:
            self.finish_reason, self._stop_reason = "length", request.length_reason

    def describe(self, start: int, end: int, *, ends: bool) -> dict[str, Any]:
        """The fields that a response's choice and a chunk's have in common, for some of the tokens."""
        logprobs = None
        if self._request.config.logprobs:
            logprobs = ChoiceLogprobs(content=[self._logprob(position) for position in range(start, end)])
        return {
            "index": self.index,
            "token_ids": [token.id for token in self.tokens[start:end]],
            "logprobs": logprobs,
            "finish_reason": self.finish_reason if ends else None,
            "stop_reason": self._stop_reason if ends else None,
        }

    def _piece(self, token_id: int, position: int) -> bytes:
        before = [token.id for token in self.tokens[max(0, position - CONTEXT_TOKENS) : position]]
        if self._request.continues_prompt:
            before = (self._request.prompt_token_ids[-CONTEXT_TOKENS:] + before)[-CONTEXT_TOKENS:]
        return self._vocabulary.piece(token_id, before)

    def _logprob(self, position: int) -> TokenLogprob:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            piece = self._piece(token_id, position)
            return {
                "token": piece.decode(errors="replace"),
                "token_id": token_id,
                "bytes": [*piece],
                "logprob": logprob,
            }

        token = self.tokens[position]
        top = [TopLogprob(**entry(*candidate)) for candidate in token.top]
        return TokenLogprob(**entry(token.id, token.logprob), top_logprobs=top)
