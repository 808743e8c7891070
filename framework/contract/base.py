"""The interface that every engine has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

from framework.contract.metrics import Metric
from framework.contract.requests import ConfigLike, RequestLike


class BaseInferEngine(ABC):
    @abstractmethod
    def infer(
        self,
        infer_requests: Iterable[RequestLike],
        request_config: ConfigLike | Iterable[ConfigLike] = None,
        metrics: Sequence[Metric] | None = None,
        *,
        use_tqdm: bool | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """One ChatCompletionResponse for each request, in order; with `stream=True`, one iterator of chunks each."""

    @abstractmethod
    async def infer_async(self, infer_request: RequestLike, request_config: ConfigLike = None, **kwargs: Any) -> Any:
        """A ChatCompletionResponse; with `stream=True`, an async iterator of chunks."""

    def close(self) -> None:  # noqa: B027 (an engine may hold nothing)
        """Frees what the engine holds. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
