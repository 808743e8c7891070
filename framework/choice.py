"""One choice as it grows: its tokens, its text, and the rules that end it."""

import codecs
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from framework.deltas import merge_delta
from framework.preparation import PreparedRequest
from framework.responses import ChoiceLogprobs, FinishReason, TokenLogprob, TopLogprob
from framework.text_stream import TextStream
from framework.vocabulary import CONTEXT_TOKENS, Vocabulary


class Token(NamedTuple):
    """What a backend produces. `logprob` and `top` are read only where the request asked for them."""

    id: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()
    hidden: Sequence[float] = ()  # the last layer's state, after the final norm, from which the logits came


def logprob_entry(vocabulary: Vocabulary, token: Token, before: Sequence[int]) -> TokenLogprob:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        piece = vocabulary.piece(token_id, before)
        return {"token": piece.decode(errors="replace"), "token_id": token_id, "bytes": [*piece], "logprob": logprob}

    top = [TopLogprob(**entry(*candidate)) for candidate in token.top]
    return TokenLogprob(**entry(token.id, token.logprob), top_logprobs=top)


class Choice(ABC):
    """It grows in steps, and each step is one chunk of a stream."""

    def __init__(self, index: int, request: PreparedRequest) -> None:
        self.index = index
        self.texts: list[str] = []  # what each step released
        self.token_count = 0
        self.finish_reason: FinishReason | None = None
        self.first_token_time = self.last_token_time = 0.0
        self._stop_reason: str | int | None = None
        self._request = request
        self._text = TextStream(request.config.stop, request.config.include_stop_str_in_output)

    @property
    def stopped(self) -> bool:
        """Whether the text has met a stop string."""
        return self._text.stopped_by is not None

    def finish(self, reason: FinishReason, stop_reason: str | int | None, token_count: int | None) -> None:
        """A last step with no token, which releases what was held back."""
        self._release("" if self.stopped else self._text.push(b"", may_stop=False, last=True))
        self.finish_reason, self._stop_reason = (
            ("stop", self._text.stopped_by) if self.stopped else (reason, stop_reason)
        )
        if token_count is not None:
            self.token_count = token_count

    def describe(self, start: int, end: int, *, ends: bool) -> dict[str, Any]:
        """The fields that a response's choice and a chunk's have in common, for some of the steps."""
        return {
            "index": self.index,
            "token_ids": self._token_ids(start, end),
            "logprobs": ChoiceLogprobs(content=self._logprobs(start, end)) if self._request.config.logprobs else None,
            "finish_reason": self.finish_reason if ends else None,
            "stop_reason": self._stop_reason if ends else None,
        }

    def delta(self, step: int) -> dict[str, Any]:
        return {"content": self.texts[step]}

    def message(self) -> dict[str, Any]:
        return {"content": "".join(self.texts)}

    def _release(self, text: str) -> None:
        self.last_token_time = time.perf_counter()
        if not self.texts:
            self.first_token_time = self.last_token_time
        self.texts.append(text)

    @abstractmethod
    def _token_ids(self, start: int, end: int) -> list[int] | None: ...

    @abstractmethod
    def _logprobs(self, start: int, end: int) -> list[TokenLogprob]: ...


class TokenChoice(Choice):
    def __init__(self, index: int, request: PreparedRequest, vocabulary: Vocabulary) -> None:
        super().__init__(index, request)
        self._tokens: list[Token] = []
        self._vocabulary = vocabulary

    def add(self, token: Token) -> None:
        request, config = self._request, self._request.config
        position = self.token_count
        may_stop = position >= config.min_tokens
        is_stop = may_stop and token.id in request.stop_ids
        is_last = is_stop or position + 1 == request.max_tokens
        hidden = (is_stop and not config.include_stop_str_in_output) or (
            config.skip_special_tokens and token.id in self._vocabulary.special_ids
        )
        piece = b"" if hidden else self._vocabulary.piece(token.id, self._before(position))
        self._release(self._text.push(piece, may_stop=may_stop, last=is_last))
        self._tokens.append(token)
        self.token_count += 1

        if self.stopped:
            self.finish_reason, self._stop_reason = "stop", self._text.stopped_by
        elif is_stop:
            self.finish_reason, self._stop_reason = "stop", token.id if token.id in config.stop_token_ids else None
        elif is_last:
            self.finish_reason, self._stop_reason = "length", request.length_reason

    def _token_ids(self, start: int, end: int) -> list[int]:
        return [token.id for token in self._tokens[start:end]]

    def _logprobs(self, start: int, end: int) -> list[TokenLogprob]:
        tokens = enumerate(self._tokens[start:end], start)
        return [logprob_entry(self._vocabulary, token, self._before(position)) for position, token in tokens]

    def _before(self, position: int) -> list[int]:
        before = [token.id for token in self._tokens[max(0, position - CONTEXT_TOKENS) : position]]
        if self._request.continues_prompt:
            before = (self._request.prompt_token_ids[-CONTEXT_TOKENS:] + before)[-CONTEXT_TOKENS:]
        return before


class TextChoice(Choice):
    """From a server that answers in text, with no ids."""

    def __init__(self, index: int, request: PreparedRequest) -> None:
        super().__init__(index, request)
        self._entries: list[Sequence[TokenLogprob]] = []
        self._fields: list[Mapping[str, Any]] = []
        # JSON can carry half of a surrogate pair, and the next event the other half.
        self._pairs = codecs.getincrementaldecoder("utf-16-le")(errors="replace")

    def add(self, text: str, logprobs: Sequence[TokenLogprob], fields: Mapping[str, Any] | None) -> None:
        whole_characters = self._pairs.decode(text.encode("utf-16-le", "surrogatepass"))
        self._entries.append(logprobs)
        self._fields.append(fields or {})
        self._release(self._text.push(whole_characters.encode()))
        self.token_count += len(logprobs) or 1  # an estimate, until `finish` brings the server's count

    def delta(self, step: int) -> dict[str, Any]:
        return {**(self._fields[step] if step < len(self._fields) else {}), **super().delta(step)}

    def message(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for fields in self._fields:
            merge_delta(merged, fields)
        return merged | super().message()

    def _token_ids(self, start: int, end: int) -> None:
        return None

    def _logprobs(self, start: int, end: int) -> list[TokenLogprob]:
        return [entry for entries in self._entries[start:end] for entry in entries]
