"""`embed`, `classify` and `rerank`, written once on top of an engine's `pool`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from framework.contract.errors import InferError, InvalidRequestError
from framework.contract.pooling import Pooled, PoolingConfig, PoolingInput, PoolingTask, RankedDocument
from framework.contract.reports import EngineInfo
from framework.contract.requests import require_list
from framework.runtime.batch import raise_failures


class PoolingMethods(ABC):
    """Their `options` are the fields of `PoolingConfig`, `use_tqdm` and `return_exceptions`."""

    info: EngineInfo

    @abstractmethod
    def run_pooling(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool, use_tqdm: bool
    ) -> list[Pooled | InferError]:
        """For backends: a result or an error for each. An invalid input raises, unless `return_exceptions`."""

    @abstractmethod
    async def run_pooling_async(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool
    ) -> list[Pooled | InferError]: ...

    def pool(
        self,
        task: PoolingTask,
        inputs: Iterable[PoolingInput],
        *,
        use_tqdm: bool = False,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """A `Pooled` for each input, which also says how many tokens were read."""
        config = PoolingConfig(task=task, **options)
        return _checked(self.run_pooling(_listed(inputs), config, return_exceptions, use_tqdm), return_exceptions)

    async def pool_async(
        self, task: PoolingTask, inputs: Iterable[PoolingInput], *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        config = PoolingConfig(task=task, **options)
        return _checked(await self.run_pooling_async(_listed(inputs), config, return_exceptions), return_exceptions)

    def embed(self, inputs: Iterable[PoolingInput], **options: Any) -> Any:
        """A float32 array with a row for each input. With `return_exceptions`, a list of rows and errors."""
        return self._stacked(self.pool("embed", inputs, **options), options)

    async def embed_async(self, inputs: Iterable[PoolingInput], **options: Any) -> Any:
        return self._stacked(await self.pool_async("embed", inputs, **options), options)

    def classify(self, inputs: Iterable[PoolingInput], **options: Any) -> Any:
        """The head's logits, inputs by `info.labels`. A classifier of tokens gives a list of tokens by labels."""
        return self._stacked(self.pool("classify", inputs, **options), options)

    async def classify_async(self, inputs: Iterable[PoolingInput], **options: Any) -> Any:
        return self._stacked(await self.pool_async("classify", inputs, **options), options)

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, **options: Any
    ) -> list[RankedDocument]:
        """The most relevant first. The earlier wins a tie."""
        pairs = _pairs(query, documents, top_n, options)
        return _ranked(pairs, self.pool("rerank", pairs, **options), top_n)

    async def rerank_async(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, **options: Any
    ) -> list[RankedDocument]:
        pairs = _pairs(query, documents, top_n, options)
        return _ranked(pairs, await self.pool_async("rerank", pairs, **options), top_n)

    def _stacked(self, results: list[Any], options: dict[str, Any]) -> Any:
        import numpy as np

        rows: list[Any] = [each if isinstance(each, InferError) else each.values for each in results]
        if options.get("return_exceptions") or self.info.task == "token_classify" or (rows and rows[0].ndim > 1):
            return rows
        width = options.get("dimensions") or self.info.embedding_size or len(self.info.labels or ())
        return np.stack(rows) if rows else np.empty((0, width), np.float32)


def _listed(inputs: Iterable[Any], of: str = "inputs") -> list[Any]:
    require_list(inputs, of)
    return list(inputs)


def _checked(results: list[Pooled | InferError], return_exceptions: bool) -> list[Pooled | InferError]:
    if not return_exceptions:
        raise_failures(results)
    return results


def _pairs(query: str, documents: Iterable[str], top_n: int | None, options: dict[str, Any]) -> list[tuple[str, str]]:
    if not isinstance(query, str):
        raise InvalidRequestError(f"the query must be text, not {type(query).__name__}")
    if top_n is not None and not (isinstance(top_n, int) and top_n > 0):
        raise InvalidRequestError(f"top_n must be at least 1, not {top_n!r:.60}")
    if options.get("return_exceptions"):
        raise InvalidRequestError(
            "a ranking has no place for errors; use pool('rerank', pairs, return_exceptions=True)"
        )
    return [(query, document) for document in _listed(documents, "documents")]


def _ranked(pairs: list[tuple[str, str]], results: list[Pooled], top_n: int | None) -> list[RankedDocument]:
    ranked = [RankedDocument(index, float(each.values[0]), pairs[index][1]) for index, each in enumerate(results)]
    return sorted(ranked, key=lambda each: -each.score)[:top_n]
