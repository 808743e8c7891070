"""What Responses and Messages share: one choice, whose whole response is what its stream ends with."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from framework import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
    InferRequest,
    RequestConfig,
    UnsupportedError,
    UsageInfo,
)
from framework.backend import TokenLogprob
from framework.bodies import Arguments, Fields
from framework_server.apis.openai import extra_fields
from framework_server.handler import EngineCall, Handler
from framework_server.model import ServedModel
from framework_server.parts import PartEvent, PartStream


def build_call(fields: Fields, arguments: Arguments, model: ServedModel) -> EngineCall:
    """Reads what is left of the body."""
    adapter = model.adapter_for(fields.get("model", str), fields.get("adapter", str))
    config = RequestConfig(**arguments.config, stream=fields.get("stream", bool))
    fields.allow("stream_options", "return_details")
    fields.finish()
    asked = {"n": config.n > 1, "prompt_logprobs": config.prompt_logprobs is not None}
    asked |= {name: getattr(config, name) for name in ("return_hidden_states", "return_sampling_mask")}
    for name, is_asked in asked.items():
        if is_asked:
            raise UnsupportedError(f"this API's response has no place for {name}; use /v1/chat/completions")
    request = InferRequest(**arguments.request, adapter=adapter)
    return EngineCall(request, model.config_for(request, config))


class SingleChoiceHandler(Handler):
    ends_with_done = False
    names_events = True

    def __init__(self, call: EngineCall, model: ServedModel) -> None:
        self.calls = [call]
        self._model_name = call.request.adapter or model.name
        self._stream = PartStream()
        self._has_begun = False
        self._logprobs: list[TokenLogprob] = []
        self._finish_reason: str | None = None
        self._stop_reason: str | int | None = None
        self._usage = UsageInfo(prompt_tokens=0, completion_tokens=0, total_tokens=0)
        self._extras: dict[str, Any] = {"seed": call.config.seed}

    @abstractmethod
    def _first_events(self) -> Iterable[Any]: ...

    @abstractmethod
    def _part_events(self, event: PartEvent) -> Iterable[Any]: ...

    @abstractmethod
    def _final_body(self) -> dict[str, Any]: ...

    @abstractmethod
    def _final_events(self) -> Iterable[Any]: ...

    def response_body(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        (response,) = filter(None, responses)
        for _ in self._take(response.choices[0], response.choices[0].message):
            pass
        self._note_end(response)
        for _ in self._close_parts():
            pass
        return self._final_body()

    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._first_events()
        for chunk in chunks:
            for choice in chunk.choices:
                yield from self._take(choice, choice.delta)
            if chunk.usage is not None:
                self._note_end(chunk)

    def last_events(self) -> Iterable[Any]:
        yield from self.events(0, ())
        yield from self._close_parts()
        yield from self._final_events()

    def _take(self, choice: Any, message: Any) -> Iterator[Any]:
        self._logprobs += choice.logprobs.content if choice.logprobs else ()
        for event in self._stream.push(message):
            yield from self._part_events(event)
        if choice.finish_reason:
            self._finish_reason, self._stop_reason = choice.finish_reason, choice.stop_reason
        if self._stream.malformed:
            self._extras["malformed_tool_call"] = True
        if problem := getattr(message, "parse_error", None):
            self._extras["parse_error"] = problem

    def _note_end(self, reply: Any) -> None:
        self._usage = reply.usage
        self._extras |= extra_fields([reply])

    def _close_parts(self) -> Iterator[Any]:
        for event in self._stream.finish():
            yield from self._part_events(event)
