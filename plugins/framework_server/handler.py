"""What every API's handler supplies: the engine calls that a request asks for, and the format of their results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from framework import ChatCompletionResponse, ChatCompletionStreamResponse, InferRequest, RequestConfig
from framework.bodies import InputPolicy
from framework_server.failures import ErrorFormat, HttpError
from framework_server.model import ServedModel
from framework_server.store import ResponseStore
from framework_server.traffic import Interruptible

RequestName = Annotated[str, Field(max_length=1024)]  # every event of a stream repeats it


@dataclass(frozen=True)
class RequestContext:
    """What reading one request's body may need."""

    model: ServedModel
    policy: InputPolicy
    store: ResponseStore


@dataclass(eq=False)
class EngineCall:
    request: InferRequest
    config: RequestConfig
    rid: str | None = None  # the name that /abort_request knows it by
    work: Interruptible = field(default_factory=Interruptible)

    @property
    def choices(self) -> int:
        return max(self.config.n, self.config.best_of or 0, self.config.num_beams)


class Handler(ABC):
    """For one request. It is built off the event loop, from the body's fields and a RequestContext."""

    ends_with_done: ClassVar[bool] = True  # whether its stream's last line is `data: [DONE]`
    names_events: ClassVar[bool] = False
    is_cumulative: ClassVar[bool] = False  # whether each event repeats those before it
    calls: list[EngineCall]

    @abstractmethod
    def response_body(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        """Only a call with a `rid` can be aborted, and so have no response."""

    @abstractmethod
    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        """For the chunks of call `number` that were ready together."""

    def abort_events(self, number: int) -> Iterable[Any]:
        return ()

    def last_events(self) -> Iterable[Any]:
        return ()

    def error_events(self, error: HttpError, error_format: ErrorFormat) -> Iterable[Any]:
        """What ends a stream that fails after it has begun."""
        return [error_format(error)[1]]
