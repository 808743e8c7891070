"""A request as the caller sees it, while replicas write its chunks and its response."""

import collections
from typing import Any

from framework import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
    EngineError,
    UnsupportedError,
)
from framework.backend import Generation, PreparedRequest, one_line, parse_answer, schema_of
from framework_ray.routing import prefix_keys
from framework_ray.wire import Order, pack

_TOLD_LAST = ("usage", "prompt_logprobs", "inexact", "weight_version")


def packed_order(request: PreparedRequest) -> bytes:
    # A schema's class stays here: its module may be missing from other machines.
    config = request.config.model_copy(update={"json_schema": schema_of(request.config)})
    pooling = (request.pooling.given, request.pooling.config) if request.pooling else None
    try:
        return pack(Order(request.source, config, request.live, request.continuations, pooling))
    except Exception as error:
        raise UnsupportedError(f"the request cannot be sent to a replica: {one_line(error)}") from None


class Relayed(Generation):
    """The replica's engine finishes the text, so it is just what that engine gives alone."""

    def __init__(self, request: PreparedRequest, model: str) -> None:
        super().__init__(request, None, model)
        self.order = packed_order(request)
        self.prefix_keys = prefix_keys(request)
        self.replicas_lost = 0
        self._chunks: list[ChatCompletionStreamResponse] = []
        self._offered = 0  # the chunks that the caller may have seen
        self._to_repeat: dict[int, collections.deque[ChatCompletionStreamResponse]] = {}
        self._open_choices = request.config.n
        self._last: ChatCompletionStreamResponse | None = None
        self._response: ChatCompletionResponse | None = None

    def has_chunk(self, number: int) -> bool:
        with self.lock:
            if number >= len(self._chunks):
                return False
            self._offered = max(self._offered, number + 1)
            return True

    def chunk(self, number: int) -> ChatCompletionStreamResponse:
        chunk, config = self._chunks[number].model_copy(update=self.header), self.request.config
        if isinstance(config.json_schema, type) and (choice := chunk.choices[0]).finish_reason == "stop":
            text = "".join(each.text for each in self._chunks[: number + 1] if each.choices[0].index == choice.index)
            answer = parse_answer(config, text, choice.stop_reason)  # the replica has only the class's schema
            reasons = {"finish_reason": answer.finish_reason, "stop_reason": answer.stop_reason}
            chunk.choices = [choice.model_copy(update=reasons)]
        return chunk

    def response(self) -> ChatCompletionResponse:
        if self.error is not None:
            raise self.error
        assert self._response is not None
        return self._response

    def start_again(self) -> None:
        """The next replica writes it from the start. What the caller has seen is checked, and not given twice."""
        with self.lock:
            self.replicas_lost += 1
            del self._chunks[self._offered :]
            self._last, self._to_repeat = None, {}
            for chunk in self._chunks:
                self._to_repeat.setdefault(chunk.choices[0].index, collections.deque()).append(chunk)
            self._open_choices = self.request.config.n - sum(map(_ends_choice, self._chunks))

    def take_chunk(self, chunk: ChatCompletionStreamResponse, lag: int = 0) -> None:
        _add_lag(chunk, lag)
        if seen := self._to_repeat.get(chunk.choices[0].index):
            if _content(seen.popleft()) != _content(chunk):
                self.fail(EngineError("a replica died in mid-stream, and the next did not repeat what had been sent"))
            return
        chunk = chunk.model_copy(update=dict.fromkeys(_TOLD_LAST))  # choices may end in another order the second time
        with self.lock:
            self._open_choices -= _ends_choice(chunk)
            if not self._open_choices:
                self._last = chunk
            elif not self.done:
                self._chunks.append(chunk)
        self.notify()

    def take_response(self, response: ChatCompletionResponse, lag: int) -> None:
        _add_lag(response, lag)
        own = {**self.header, "config": self.request.config}
        if isinstance(self.request.config.json_schema, type):
            for choice in response.choices:
                if choice.finish_reason == "stop":
                    message = choice.message
                    answer = parse_answer(self.request.config, message.content, choice.stop_reason)
                    message.parsed, message.parse_error, choice.finish_reason, choice.stop_reason = answer
        with self.lock:
            if self.done:
                return
            self._response = response = response.model_copy(update=own)
            if self._last is not None:
                self._chunks.append(
                    self._last.model_copy(update={name: getattr(response, name) for name in _TOLD_LAST})
                )
            self.done = True
        self.notify()


def _add_lag(reply: ChatCompletionResponse | ChatCompletionStreamResponse, lag: int) -> None:
    """A replica that was restarted took the updates in fewer steps, so its versions are behind by that many."""
    if lag and isinstance(reply.weight_version, int):
        reply.weight_version += lag
    for choice in reply.choices if lag else ():
        choice.weight_versions = choice.weight_versions and [each + lag for each in choice.weight_versions]


def _ends_choice(chunk: ChatCompletionStreamResponse) -> bool:
    return chunk.choices[0].finish_reason is not None


def _content(chunk: ChatCompletionStreamResponse) -> dict[str, Any]:
    return chunk.choices[0].model_dump(include={"delta", "token_ids", "finish_reason"})
