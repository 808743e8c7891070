"""What a dialect makes of a request: the engine's work, and how to word what comes of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from framework import ChatCompletionResponse, ChatCompletionStreamResponse, InferRequest, RequestConfig
from framework_server.traffic import Interruptible

RequestName = Annotated[str, Field(max_length=1024)]  # every event of a stream repeats it


@dataclass(eq=False)
class Job:
    """One call of the engine."""

    request: InferRequest
    config: RequestConfig
    rid: str | None = None  # the name that /abort_request knows it by
    work: Interruptible = field(default_factory=Interruptible)

    @property
    def choices(self) -> int:
        return max(self.config.n, self.config.best_of or 0, self.config.num_beams)


class Plan(ABC):
    """It is built off the server's loop, from the body's fields and the served model."""

    ends_with_done: ClassVar[bool] = True
    jobs: list[Job]

    @abstractmethod
    def whole(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        """The reply's body. Only a job with a `rid` can be aborted, and so have no response."""

    @abstractmethod
    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        """For the chunks of job `number` that were ready together."""

    def abort_events(self, number: int) -> Iterable[Any]:
        return ()

    def last_events(self) -> Iterable[Any]:
        return ()
