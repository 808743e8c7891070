"""One choice as it grows: its tokens, its text, and the rules that end it."""

import codecs
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from framework.contract.responses import (
    ChatCompletionResponseChoice,
    ChoiceLogprobs,
    FinishReason,
    PromptLogprob,
    TokenLogprob,
    TopLogprob,
)
from framework.pipeline.output.answers import ParsedAnswer, parse_answer
from framework.pipeline.output.deltas import merge_delta
from framework.pipeline.output.message_reader import MessageReader
from framework.pipeline.prepare.preparer import PreparedRequest
from framework.pipeline.vocabulary import CONTEXT_TOKENS, Vocabulary


class Token(NamedTuple):
    """What a backend produces. `logprob` and `top` are read only where the request asked for them."""

    id: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()
    hidden: Sequence[float] = ()  # the last layer's state, after the final norm, from which the logits came
    rank: int | None = None  # of a prompt's token: 1 for the likeliest. Unset, it is its place in `top`, if it has one
    sampling_mask: Sequence[int] = ()  # the ids that it was drawn from, in ascending order
    experts: Sequence[Sequence[int]] = ()  # for each mixture of experts, those that the token before it went through


def logprob_entry(vocabulary: Vocabulary, token: Token, before: Sequence[int]) -> TokenLogprob:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        piece = vocabulary.piece(token_id, before)
        return {"token": piece.decode(errors="replace"), "token_id": token_id, "bytes": [*piece], "logprob": logprob}

    top = [TopLogprob(**entry(*candidate)) for candidate in token.top]
    return TokenLogprob(**entry(token.id, token.logprob), top_logprobs=top)


def prompt_logprob_entry(vocabulary: Vocabulary, token: Token, before: Sequence[int]) -> PromptLogprob:
    places = (place for place, (token_id, _) in enumerate(token.top, 1) if token_id == token.id)
    return PromptLogprob(**dict(logprob_entry(vocabulary, token, before)), rank=token.rank or next(places, None))


class Choice:
    """It grows in steps, and each step is one chunk of a stream."""

    def __init__(self, index: int, request: PreparedRequest) -> None:
        self.index = index
        self.texts: list[str] = []  # what each step released
        self.token_count = 0
        self.finish_reason: FinishReason | None = None
        self.first_token_time = self.last_token_time = 0.0
        self._stop_reason: str | int | None = None
        self._answer: ParsedAnswer | None = None
        self._request = request
        self._reader = MessageReader(request.reply, request.config, index)
        self._fields: dict[int, dict[str, Any]] = {}  # what some steps added to the message besides content

    @property
    def stopped(self) -> bool:
        """Whether the text has met a stop string."""
        return self._reader.stopped_by is not None

    @property
    def reasoning_tokens(self) -> int:
        """0 where the text did not come as tokens."""
        return 0

    def finish(self, reason: FinishReason, stop_reason: str | int | None, token_count: int | None) -> None:
        """A last step with no token, which releases what was held back."""
        self._release(*(("", {}) if self.stopped else self._reader.push(b"", may_stop=False, last=True)))
        self._end(reason, stop_reason)
        if token_count is not None:
            self.token_count = token_count

    def describe(self, start: int, end: int, *, ends: bool) -> dict[str, Any]:
        """The fields that a response's choice and a chunk's have in common, for some of the steps."""
        answer = self._parsed_answer() if ends else None
        reasons = (answer.finish_reason, answer.stop_reason) if answer else (self.finish_reason, self._stop_reason)
        return {
            "index": self.index,
            "token_ids": self._token_ids(start, end),
            "logprobs": ChoiceLogprobs(content=self._logprobs(start, end)) if self._request.config.logprobs else None,
            "finish_reason": reasons[0] if ends else None,
            "stop_reason": reasons[1] if ends else None,
        }

    def delta(self, step: int) -> dict[str, Any]:
        return _numbered({**self._fields.get(step, {}), "content": self.texts[step]})

    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for fields in self._fields.values():
            merge_delta(message, fields)
        message["content"] = "".join(self.texts)
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
        if answer := self._parsed_answer():
            message.update(parsed=answer.parsed, parse_error=answer.parse_error)
        return message

    def _parsed_answer(self) -> ParsedAnswer | None:
        """Once the choice has ended. The reader's thread checks it, so that the backend's need not."""
        if self._answer is None and self._request.config.json_schema is not None and self.finish_reason == "stop":
            self._answer = parse_answer(self._request.config, "".join(self.texts), self._stop_reason)
        return self._answer

    def _end(self, reason: FinishReason, stop_reason: str | int | None) -> None:
        if self.stopped:
            reason, stop_reason = "stop", self._reader.stopped_by
        self.finish_reason = "tool_calls" if reason == "stop" and self._reader.has_calls else reason
        self._stop_reason = stop_reason

    def _release(self, text: str, *more: Mapping[str, Any]) -> None:
        for fields in filter(None, more):
            merge_delta(self._fields.setdefault(len(self.texts), {}), fields)
        self.last_token_time = time.perf_counter()
        if not self.texts:
            self.first_token_time = self.last_token_time
        self.texts.append(text)

    def _token_ids(self, start: int, end: int) -> list[int] | None:
        return None

    def _logprobs(self, start: int, end: int) -> list[TokenLogprob]:
        return []


class TokenChoice(Choice):
    def __init__(self, index: int, request: PreparedRequest, vocabulary: Vocabulary) -> None:
        super().__init__(index, request)
        self._ids: list[int] = []
        # Kept only where more than the id is reported: the garbage collector would have to visit every one.
        self._tokens: list[Token] = []
        config = request.config
        self._keeps_tokens = (
            config.logprobs
            or config.return_hidden_states
            or config.return_sampling_mask
            or config.return_routed_experts
        )
        self._triggers: frozenset[str] | None = None  # the reader's, after the last token
        self._vocabulary = vocabulary
        self._plain_texts, self._stop_ids = vocabulary.plain_texts, request.stop_ids  # nearer, for every token
        self._length = len(request.continuations[index]) if request.continuations else request.max_tokens

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.thought_pieces

    def add_plain(self, token: Token) -> bool:
        """Adds a token that is only so much more content, as most are. For any other it does nothing, and says so."""
        token_id, triggers, texts = token.id, self._triggers, self._plain_texts
        text = texts[token_id] if 0 <= token_id < len(texts) else None
        if text is None or triggers is None or (triggers and not triggers.isdisjoint(text)):
            return False
        if token_id in self._stop_ids or self.token_count + 1 == self._length:
            return False
        self.texts.append(text)
        self._ids.append(token_id)
        if self._keeps_tokens:
            self._tokens.append(token)
        self.token_count += 1
        self.last_token_time = time.perf_counter()
        return True

    def add(self, token: Token) -> None:
        request, config = self._request, self._request.config
        if config.max_tokens == 0:
            return self.finish("length", None, None)
        position = self.token_count
        may_stop = position >= config.min_tokens
        is_stop = may_stop and token.id in request.stop_ids
        is_last = is_stop or position + 1 == self._length
        is_skipped = (
            config.skip_special_tokens
            and token.id in self._vocabulary.special_ids
            and token.id not in request.reply.marks
        )
        hidden = is_skipped or (is_stop and not config.include_stop_str_in_output)
        piece = b"" if hidden else self._vocabulary.piece(token.id, self._before(position))
        if is_stop and hidden and request.reply.templated:
            self._reader.note_end(self._vocabulary.piece(token.id, self._before(position)))
        skipped = request.stop_specials.get(token.id, "") if is_skipped and not is_stop else ""
        self._release(*self._reader.push(piece, may_stop=may_stop, last=is_last, skipped=skipped))
        self._ids.append(token.id)
        if self._keeps_tokens:
            self._tokens.append(token)
        self.token_count += 1
        self._triggers = self._reader.triggers
        if self._triggers is not None:
            self._vocabulary.learn_plain_text(token.id)

        if is_stop or self.stopped:
            self._end("stop", token.id if token.id in config.stop_token_ids else None)
        elif is_last:
            self._end("length", request.length_reason)

    def describe(self, start: int, end: int, *, ends: bool) -> dict[str, Any]:
        fields = super().describe(start, end, ends=ends)
        if self._request.config.return_hidden_states:
            fields["hidden_states"] = [token.hidden for token in self._tokens[start:end]]
        if self._request.config.return_routed_experts:
            fields["routed_experts"] = [token.experts for token in self._tokens[start:end]]
        if self._request.config.return_sampling_mask:
            fields["sampling_mask"] = [token.sampling_mask for token in self._tokens[start:end]]
        return fields

    def _token_ids(self, start: int, end: int) -> list[int]:
        return self._ids[start:end]

    def _logprobs(self, start: int, end: int) -> list[TokenLogprob]:
        tokens = enumerate(self._tokens[start:end], start)
        return [logprob_entry(self._vocabulary, token, self._before(position)) for position, token in tokens]

    def _before(self, position: int) -> list[int]:
        before = self._ids[max(0, position - CONTEXT_TOKENS) : position]
        if self._request.continues_prompt:
            before = (self._request.prompt_token_ids[-CONTEXT_TOKENS:] + before)[-CONTEXT_TOKENS:]
        return before or (self._vocabulary.mid_text if self._request.reply.keeps_first_space else [])


class TextChoice(Choice):
    """From a server that answers in text, with no ids."""

    def __init__(self, index: int, request: PreparedRequest) -> None:
        super().__init__(index, request)
        self._entries: list[Sequence[TokenLogprob]] = []
        # JSON can carry half of a surrogate pair, and the next event the other half.
        self._pairs = codecs.getincrementaldecoder("utf-16-le")(errors="replace")

    def add(self, text: str, logprobs: Sequence[TokenLogprob], fields: Mapping[str, Any] | None) -> None:
        whole_characters = self._pairs.decode(text.encode("utf-16-le", "surrogatepass"))
        self._entries.append(logprobs)
        self._release(*self._reader.push(whole_characters.encode()), fields or {})
        self.token_count += len(logprobs) or 1  # an estimate, until `finish` brings the server's count

    def _logprobs(self, start: int, end: int) -> list[TokenLogprob]:
        return [entry for entries in self._entries[start:end] for entry in entries]


class WholeChoice(Choice):
    """Written by another request, and handed over in one step."""

    def take(self, given: ChatCompletionResponseChoice, token_count: int) -> None:
        self._given = given
        self._release(given.message.content)
        self.token_count, self.finish_reason = token_count, given.finish_reason or "stop"

    def describe(self, start: int, end: int, *, ends: bool) -> dict[str, Any]:
        fields = {name: value for name, value in self._given if name != "message"}
        return fields | {"index": self.index, "finish_reason": self.finish_reason}

    def delta(self, step: int) -> dict[str, Any]:
        return _numbered(self._given.message.model_dump(exclude={"role", "parse_error"}, exclude_none=True))

    def message(self) -> dict[str, Any]:
        return dict(self._given.message)


def _numbered(delta: dict[str, Any]) -> dict[str, Any]:
    """In a stream, each tool call says which it is."""
    if calls := delta.get("tool_calls"):
        return delta | {"tool_calls": [{"index": index, **call} for index, call in enumerate(calls)]}
    return delta
