"""One request in flight. A backend writes tokens into it from its own thread, and handles read them from theirs."""

import threading
import time
from collections.abc import Callable
from typing import Any

from framework import responses
from framework.choice import Choice, Token
from framework.errors import InferError
from framework.preparation import PreparedRequest
from framework.vocabulary import Vocabulary


class Generation:
    """A backend uses `request`, `emit`, `fail`, `cached_tokens`, `done` and `watch`."""

    def __init__(self, request: PreparedRequest, vocabulary: Vocabulary, model: str) -> None:
        self.request = request
        self.cached_tokens = 0
        self.done = False
        self.error: InferError | None = None
        self._choices = [Choice(index, request, vocabulary) for index in range(request.config.n)]
        self._unfinished = len(self._choices)
        self._events: list[tuple[Choice, int, bool]] = []  # choice, position, whether it ends there
        self._header: dict[str, Any] = {
            "id": responses.new_response_id(),
            "created": int(time.time()),
            "model": model,
            "request_id": request.id,
        }
        self._start_time = time.perf_counter()
        # Re-entrant: the garbage collector may drop a handle, and so cancel this, in a thread that is inside it.
        self._lock = threading.RLock()
        self._token_watchers: list[Callable[[], object]] = []
        self._done_watchers: list[Callable[[], object]] = []

    def emit(self, index: int, token: Token) -> bool:
        """Adds a token to a choice, and says whether that choice wants another."""
        choice = self._choices[index]
        with self._lock:
            if self.done or choice.finish_reason:
                return False
            choice.add(token)
            ends = choice.finish_reason is not None
            self._events.append((choice, len(choice.tokens) - 1, ends))
            self._unfinished -= ends
            self.done = self.done or self._unfinished == 0
        self._notify()
        return not ends and not self.done

    def fail(self, error: InferError) -> bool:
        """Ends every choice with `error`. Returns False, and does nothing, if the request had already ended."""
        with self._lock:
            if self.done:
                return False
            self.error, self.done = error, True
        self._notify()
        return True

    def watch(self, callback: Callable[[], object], *, for_chunk: int | None = None) -> None:
        """Calls `callback` once, from any thread, when the request ends or has that chunk. It must not block."""
        with self._lock:
            if not self.done and (for_chunk is None or not self.has_chunk(for_chunk)):
                (self._done_watchers if for_chunk is None else self._token_watchers).append(callback)
                return
        callback()

    def unwatch(self, callback: Callable[[], object]) -> None:
        with self._lock:
            for watchers in (self._token_watchers, self._done_watchers):
                if callback in watchers:
                    watchers.remove(callback)

    def _notify(self) -> None:
        with self._lock:
            watchers, self._token_watchers = self._token_watchers, []
            if self.done:
                # In the order they came, so that the backend hears of a cancel before any caller does.
                watchers, self._done_watchers = self._done_watchers + watchers, []
        for callback in watchers:
            callback()

    def has_chunk(self, number: int) -> bool:
        return number < len(self._events)

    def chunk(self, number: int) -> responses.ChatCompletionStreamResponse:
        with self._lock:
            choice, position, ends = self._events[number]
            is_last = self._unfinished == 0 and number == len(self._events) - 1
        delta = responses.DeltaMessage(role=None if position else "assistant", content=choice.texts[position])
        fields = choice.describe(position, position + 1, ends=ends)
        return responses.ChatCompletionStreamResponse(
            **self._header,
            choices=[responses.ChatCompletionResponseStreamChoice(delta=delta, **fields)],
            usage=self._usage() if is_last else None,
        )

    def response(self) -> responses.ChatCompletionResponse:
        """Only once the request is done."""
        if self.error is not None:
            raise self.error
        choices = [
            responses.ChatCompletionResponseChoice(
                message=responses.ChatMessage(content="".join(choice.texts)),
                **choice.describe(0, len(choice.tokens), ends=True),
            )
            for choice in self._choices
        ]
        return responses.ChatCompletionResponse(
            **self._header,
            choices=choices,
            usage=self._usage(),
            prompt_token_ids=self.request.prompt_token_ids,
            config=self.request.config,
            inexact=list(self.request.inexact),
            timings=self._timings(),
        )

    def _usage(self) -> responses.UsageInfo:
        prompt, completion = len(self.request.prompt_token_ids), len(self._events)
        return responses.UsageInfo(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            prompt_tokens_details=responses.PromptTokensDetails(cached_tokens=self.cached_tokens),
        )

    def _timings(self) -> responses.Timings:
        gaps = len(self._events) - len(self._choices)
        writing = sum(choice.last_token_time - choice.first_token_time for choice in self._choices)
        return responses.Timings(
            time_to_first_token=min(choice.first_token_time for choice in self._choices) - self._start_time,
            time_between_tokens=writing / gaps if gaps else None,
            total_time=max(choice.last_token_time for choice in self._choices) - self._start_time,
        )
