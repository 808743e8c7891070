"""One request in flight. A backend writes tokens into it from its own thread, and handles read them from theirs."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framework.contract import responses
from framework.contract.errors import InferError, engine_error
from framework.pipeline.output.choice import Choice, TextChoice, Token, TokenChoice, WholeChoice, prompt_logprob_entry
from framework.pipeline.prepare.preparer import PreparedRequest
from framework.pipeline.residual import ActivationLog
from framework.pipeline.vocabulary import CONTEXT_TOKENS, Vocabulary

logger = logging.getLogger(__name__)


class Generation:
    """A backend uses `request`, `emit`, `fail`, `cached_tokens`, `done` and `watch`.

    One that speaks to a server also has `emit_text`, `finish`, `restart` and `score_prompt`. It sets the attributes
    before the call that ends the last choice.

    A subclass that relays another engine's answer overrides `has_chunk`, `chunk` and `response`, and gives them its
    `header`. It changes what they return, or `done`, under `lock`, and then calls `notify`.
    """

    def __init__(self, request: PreparedRequest, vocabulary: Vocabulary | None, model: str) -> None:
        self.request = request
        self.cached_tokens = 0
        self.reasoning_tokens: dict[int, int] = {}  # by choice, where a server counts them
        self.prompt_tokens = len(request.prompt_token_ids)
        self.inexact = list(request.inexact)
        self.extra: dict[str, Any] = {}  # a server's own fields, kept on the response
        self.activations = ActivationLog(request.hooks) if request.hooks and request.hooks.read_layers else None
        self.arrives_whole = False  # so the time between tokens is not known
        self.weight_version: int | str | None = None
        self.thread: threading.Thread | None = None  # the step loop's, where one writes it
        self.done = False
        self.error: InferError | None = None
        self._updates: list[tuple[int, list[int]]] = []  # each later weight version, and the choices' lengths then
        self.scoring_has_begun = True  # unless its backend knows that no known token has been read yet
        self.prompt_experts: list[Any] | None = None  # as `Token.experts`, for all but the prompt's last token
        self._vocabulary = vocabulary
        self._prompt_scores: Sequence[Token] | None = None
        self._choices = [self._new_choice(index) for index in range(request.config.n)]
        self._unfinished = len(self._choices)
        self._events: list[int] = []  # for each chunk, its step in its choice times n, plus that choice's index
        self.header: dict[str, Any] = {
            "id": responses.new_response_id(),
            "created": int(time.time()),
            "model": model,
            "request_id": request.id,
        }
        self._start_time = time.perf_counter()
        # Re-entrant: the garbage collector may drop a handle, and so cancel this, in a thread that is inside it.
        self.lock = threading.RLock()
        self._token_watchers: list[Callable[[], object]] = []
        self._done_watchers: list[Callable[[], object]] = []

    def emit(self, index: int, token: Token) -> bool:
        """Adds a token to a choice, and says whether that choice wants another."""
        choice = self._choices[index]
        if not isinstance(choice, TokenChoice):
            raise TypeError("this request is answered in text; use emit_text")
        with self.lock:
            if is_plain := not (self.done or choice.finish_reason) and choice.add_plain(token):
                self._events.append((len(choice.texts) - 1) * len(self._choices) + index)
                if not self._token_watchers:
                    return True
        if not is_plain:
            return self._extend(choice, choice.add, token)
        self.notify()
        return not self.done

    def emit_text(
        self,
        index: int,
        text: str,
        logprobs: Sequence[responses.TokenLogprob] = (),
        fields: Mapping[str, Any] | None = None,
    ) -> bool:
        """Adds text, and any other `fields` of the message. False means that it wants no more, and awaits `finish`."""
        choice = self._choices[index]
        if not isinstance(choice, TextChoice):
            raise TypeError("this request is answered in ids; use emit")
        return not choice.stopped and self._extend(choice, choice.add, text, logprobs, fields) and not choice.stopped

    def finish(
        self,
        index: int,
        reason: responses.FinishReason,
        stop_reason: str | int | None = None,
        token_count: int | None = None,
    ) -> None:
        """Ends a choice that the request's own rules have not ended. `token_count` is for one written in text."""
        choice = self._choices[index]
        self._extend(choice, choice.finish, reason, stop_reason, token_count)

    def restart(self, index: int) -> bool:
        """Forgets what a choice has so far, unless the caller may have seen some of it."""
        with self.lock:
            choice = self._choices[index]
            if not choice.texts:
                return True
            if self.request.live or choice.finish_reason:
                return False
            self._events = [event for event in self._events if event % len(self._choices) != index]
            self._choices[index] = self._new_choice(index)
            self._updates = [(version, starts) for version, starts in self._updates if starts[index] == sys.maxsize]
            return True

    def score_prompt(self, tokens: Sequence[Token]) -> None:
        """Takes the logprobs of the prompt's last tokens."""
        if self._vocabulary is None:
            raise TypeError("scoring a prompt needs a tokenizer")
        self._prompt_scores = tokens

    def _prompt_logprobs(self) -> list[responses.PromptLogprob | None] | None:
        """Made by the reader, since the backend's thread has better things to do."""
        if (tokens := self._prompt_scores) is None or (vocabulary := self._vocabulary) is None:
            return None
        prompt = self.request.prompt_token_ids
        start = len(prompt) - len(tokens)
        scored = [
            prompt_logprob_entry(vocabulary, token, prompt[max(0, position - CONTEXT_TOKENS) : position])
            for position, token in enumerate(tokens, start)
        ]
        return [*[None] * start, *scored]

    def adopt(self, index: int, given: responses.ChatCompletionResponseChoice, token_count: int) -> None:
        """Ends a choice that has nothing yet with another request's. `token_count` is what it cost."""
        choice = self._choices[index] = WholeChoice(index, self.request)
        self.arrives_whole = True
        self._extend(choice, choice.take, given, token_count)

    def token_count(self, index: int) -> int:
        return self._choices[index].token_count

    @property
    def has_tokens(self) -> bool:
        return any(choice.token_count for choice in self._choices)

    @property
    def is_scoring(self) -> bool:
        """Scores have no version for each token, so the weights must not change under them."""
        wants_prompt = self.request.config.prompt_logprobs is not None and self._prompt_scores is None
        wants_prompt |= self.request.config.return_routed_experts and self.prompt_experts is None
        return self.scoring_has_begun and (wants_prompt or bool(self.request.continuations))

    def note_update(self, weight_version: int) -> None:
        """Its tokens from now on come from these weights."""
        with self.lock:
            if self.done:
                return
            if self.has_tokens:
                self._updates.append((weight_version, [choice.token_count for choice in self._choices]))
            else:
                self.weight_version = weight_version

    def note_choice_update(self, index: int, position: int, weight_version: int) -> None:
        """One choice's tokens from `position` on come from these weights, where a server writes each choice apart."""
        with self.lock:
            starts = [position if choice.index == index else sys.maxsize for choice in self._choices]
            self._updates = sorted([*self._updates, (weight_version, starts)], key=lambda update: min(update[1]))

    def has_ended(self, index: int) -> bool:
        return self.done or self._choices[index].finish_reason is not None

    def _new_choice(self, index: int) -> Choice:
        if self._vocabulary is None or not self.request.answers_in_ids:
            return TextChoice(index, self.request)
        return TokenChoice(index, self.request, self._vocabulary)

    def _extend(self, choice: Choice, step: Callable[..., None], *arguments: Any) -> bool:
        with self.lock:
            if self.done or choice.finish_reason:
                return False
            try:
                step(*arguments)
            except Exception as error:  # a plugin's tool format runs here, on the engine's thread
                self.error, self.done = engine_error("reading the reply failed", error), True
            else:
                self._events.append((len(choice.texts) - 1) * len(self._choices) + choice.index)
                self._unfinished -= choice.finish_reason is not None
                self.done = self.done or self._unfinished == 0
        self.notify()
        return not (choice.finish_reason or self.done)

    def fail(self, error: InferError) -> bool:
        """Ends every choice with `error`. Returns False, and does nothing, if the request had already ended."""
        with self.lock:
            if self.done:
                return False
            self.error, self.done = error, True
        self.notify()
        return True

    def watch(self, callback: Callable[[], object], *, for_chunk: int | None = None) -> None:
        """Calls `callback` once, from any thread, when the request ends or has that chunk. It must not block."""
        with self.lock:
            if not self.done and (for_chunk is None or not self.has_chunk(for_chunk)):
                (self._done_watchers if for_chunk is None else self._token_watchers).append(callback)
                return
        _call(callback)

    def unwatch(self, callback: Callable[[], object]) -> None:
        with self.lock:
            for watchers in (self._token_watchers, self._done_watchers):
                if callback in watchers:
                    watchers.remove(callback)

    def notify(self) -> None:
        with self.lock:
            watchers, self._token_watchers = self._token_watchers, []
            if self.done:
                # In the order they came, so that the backend hears of a cancel before any caller does.
                watchers, self._done_watchers = self._done_watchers + watchers, []
        for callback in watchers:
            _call(callback)

    def has_chunk(self, number: int) -> bool:
        return number < len(self._events)

    def chunk(self, number: int) -> responses.ChatCompletionStreamResponse:
        with self.lock:
            position, index = divmod(self._events[number], len(self._choices))
            choice = self._choices[index]
            ends = choice.finish_reason is not None and position == len(choice.texts) - 1
            is_last = self._unfinished == 0 and number == len(self._events) - 1
        delta = responses.DeltaMessage(role=None if position else "assistant", **choice.delta(position))
        fields = self._describe(choice, position, position + 1, ends=ends)
        return responses.ChatCompletionStreamResponse(
            **self.header,
            choices=[responses.ChatCompletionResponseStreamChoice(delta=delta, **fields)],
            usage=self._usage() if is_last else None,
            prompt_logprobs=self._prompt_logprobs() if is_last else None,
            inexact=list(dict.fromkeys(self.inexact)) if is_last else None,
            weight_version=self.weight_version if is_last else None,
        )

    def response(self) -> responses.ChatCompletionResponse:
        """Only once the request is done."""
        if self.error is not None:
            raise self.error
        log = self.activations
        choices = [
            responses.ChatCompletionResponseChoice(
                message=responses.ChatMessage(**choice.message()),
                **self._describe(choice, 0, len(choice.texts), ends=True),
                **(log.fields(choice.index, choice.token_count, self.request.config) if log else {}),
            )
            for choice in self._choices
        ]
        own = responses.ChatCompletionResponse.model_fields
        return responses.ChatCompletionResponse(
            **self.header,
            **{name: value for name, value in self.extra.items() if name not in own},
            choices=choices,
            usage=self._usage(),
            prompt_token_ids=None if self.request.embeds_digest else self.request.prompt_token_ids or None,
            prompt_logprobs=self._prompt_logprobs(),
            weight_version=self.weight_version,
            config=self.request.config,
            inexact=list(dict.fromkeys(self.inexact)),
            timings=self._timings(),
        )

    def _describe(self, choice: Choice, start: int, end: int, *, ends: bool) -> dict[str, Any]:
        fields = choice.describe(start, end, ends=ends)
        if self.prompt_experts and start == 0:
            fields["routed_experts"] = self.prompt_experts + fields["routed_experts"]
        if self._updates:
            versions = [self.weight_version] * len(fields["token_ids"])
            for version, lengths in self._updates[:]:
                first = max(lengths[choice.index] - start, 0)
                versions[first:] = [version] * (len(versions) - first)
            fields["weight_versions"] = versions
        return fields

    def _usage(self) -> responses.UsageInfo:
        prompt, completion = self.prompt_tokens, sum(choice.token_count for choice in self._choices)
        thought = sum(self.reasoning_tokens.get(choice.index, choice.reasoning_tokens) for choice in self._choices)
        details = responses.CompletionTokensDetails(reasoning_tokens=thought)
        return responses.UsageInfo(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            prompt_tokens_details=responses.PromptTokensDetails(cached_tokens=self.cached_tokens),
            completion_tokens_details=details if thought or self.reasoning_tokens else None,
        )

    def _timings(self) -> responses.Timings:
        gaps = 0 if self.arrives_whole else sum(max(choice.token_count - 1, 0) for choice in self._choices)
        writing = sum(choice.last_token_time - choice.first_token_time for choice in self._choices)
        return responses.Timings(
            time_to_first_token=min(choice.first_token_time for choice in self._choices) - self._start_time,
            time_between_tokens=writing / gaps if gaps else None,
            total_time=max(choice.last_token_time for choice in self._choices) - self._start_time,
        )


def _call(callback: Callable[[], object]) -> None:
    """A caller's callback must not end the engine's thread, nor keep the other watchers from waking."""
    try:
        callback()
    except BaseException as error:
        if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
            raise  # Ctrl-C
        logger.exception("a request's callback raised")
