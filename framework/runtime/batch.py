"""Many requests at once: pairing them with configs, and collecting them as they finish."""

import functools
import itertools
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

from framework.contract.errors import BatchError, InferError, InvalidRequestError
from framework.contract.metrics import Metric
from framework.contract.requests import ConfigLike, RequestConfig, RequestLike, require_list
from framework.contract.responses import ChatCompletionResponse
from framework.contract.seeds import RepeatSeeds
from framework.runtime.handle import InferHandle

Outcome: TypeAlias = ChatCompletionResponse | InferError
Configs: TypeAlias = ConfigLike | Iterable[ConfigLike]


def pair_with_configs(
    requests: Iterable[RequestLike], configs: Configs
) -> Iterator[tuple[RequestLike, ConfigLike, RepeatSeeds | None]]:
    """Checks what it can at once, and reads the requests lazily."""
    require_list(requests)
    if configs is None or isinstance(configs, RequestConfig | Mapping | str) or not isinstance(configs, Iterable):
        shared, repeats = RequestConfig.snapshot({} if configs is None else configs), RepeatSeeds()
        return ((request, shared, repeats) for request in requests)
    if isinstance(requests, Sized) and isinstance(configs, Sized) and len(requests) != len(configs):
        raise InvalidRequestError(f"there are {len(requests)} requests but {len(configs)} configs")
    return _pair_each(requests, configs)


def _pair_each(requests: Iterable[RequestLike], configs: Iterable[ConfigLike]) -> Iterator[tuple[Any, Any, None]]:
    missing = object()
    for index, (request, config) in enumerate(itertools.zip_longest(requests, configs, fillvalue=missing)):
        if request is missing or config is missing:
            raise InvalidRequestError(f"the {'requests' if request is missing else 'configs'} ran out after {index}")
        yield request, config, None


class Collector:
    """Hands back requests in the order they finish. Leaving its `with` block cancels the rest."""

    def __init__(self, metrics: Sequence[Metric], use_tqdm: bool, total: int | None) -> None:
        self._metrics = metrics
        self._pending: dict[int, InferHandle | InferError] = {}
        self._finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._bar = None
        if use_tqdm:
            from tqdm.auto import tqdm  # slow to import inside IPython

            self._bar = tqdm(total=total, unit="request", dynamic_ncols=True)

    def __enter__(self) -> "Collector":
        return self

    def __exit__(self, *_: object) -> None:
        for pending in self._pending.values():
            if isinstance(pending, InferHandle):
                pending.cancel()
        if self._bar is not None:
            self._bar.close()

    def add(self, index: int, pending: InferHandle | InferError) -> None:
        self._pending[index] = pending
        if isinstance(pending, InferHandle):
            pending.when_finished(functools.partial(self._finished.put, index))
        else:
            self._finished.put(index)

    def drain(self, down_to: int = 0) -> Iterator[tuple[int, Outcome]]:
        """Yields what has finished, and waits for more while over `down_to` requests are pending."""
        while len(self._pending) > down_to or not self._finished.empty():
            if self._finished.empty() and isinstance(first := next(iter(self._pending.values())), InferHandle):
                first.refuse_deadlock()
            index = self._finished.get()
            outcome = _outcome_of(self._pending.pop(index))
            if not isinstance(outcome, InferError):
                for metric in self._metrics:
                    metric.update(outcome)
            if self._bar is not None:
                self._bar.update()
            yield index, outcome


def _outcome_of(pending: InferHandle | InferError) -> Outcome:
    try:
        return pending.result() if isinstance(pending, InferHandle) else pending
    except InferError as error:
        return error


def raise_failures(results: list[Any]) -> None:
    failed = [index for index, result in enumerate(results) if isinstance(result, InferError)]
    if failed:
        first = results[failed[0]]
        raise BatchError(
            f"{len(failed)} of {len(results)} requests failed; request {failed[0]}: {first}", results
        ) from first
