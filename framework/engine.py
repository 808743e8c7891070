"""`infer`, `infer_async` and the rest, written once for every backend."""

import asyncio
import dataclasses
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from framework.base import BaseInferEngine
from framework.batch import Collector, Configs, Outcome, pair_with_configs, raise_failures
from framework.capabilities import Capabilities
from framework.errors import EngineError, InferError, InvalidRequestError, UnsupportedError, unknown_name
from framework.generation import Generation
from framework.handle import ChunkStream, InferHandle
from framework.metrics import Metric
from framework.options import EngineOptions
from framework.preparation import ModelText, PreparedRequest, Preparer, TextPreparer, TokenPreparer
from framework.reports import EngineInfo, EngineStats
from framework.requests import ConfigLike, InferRequest, RequestLike
from framework.seeds import RepeatSeeds
from framework.support import Support


class InferEngine(BaseInferEngine):
    """A backend subclasses this and supplies `start`. Any number of threads and event loops may share one engine."""

    def __init__(
        self, info: EngineInfo, capabilities: Capabilities, text: ModelText | None, options: EngineOptions
    ) -> None:
        """With no `text`, the backend gets prompts as they were written, and answers with `emit_text`."""
        self.info = info
        self.capabilities = capabilities
        self.model_text = text  # for an engine that stands in front of this one
        support = Support(info.backend, capabilities, refuse_inexact=options.on_inexact == "error")
        self._preparer: Preparer = TokenPreparer(text, options, support) if text else TextPreparer(options, support)
        self._process = os.getpid()
        self._closed = False

    @abstractmethod
    def start(self, generations: Sequence[Generation]) -> None:
        """For backends: begins work on requests that arrived together, and returns at once.

        Each must get `emit` until it says to stop, or `fail`. One that becomes `done` by itself was cancelled.
        """

    def check_request(self, request: PreparedRequest) -> None:
        """For backends: raises InvalidRequestError or UnsupportedError to refuse a request before any work."""

    @abstractmethod
    def stats(self) -> EngineStats: ...

    def flush_cache(self) -> None:
        """Forgets every cached prefix."""
        raise UnsupportedError(f"the {self.info.backend} backend cannot flush its cache")

    def close(self) -> None:
        self._closed = True

    def submit(self, infer_request: RequestLike, request_config: ConfigLike = None) -> InferHandle:
        """Checks and starts one request, without waiting for it."""
        self._require_usable()
        return self._launch([dataclasses.replace(self._prepare(infer_request, request_config), live=True)])[0]

    def infer(
        self,
        infer_requests: Iterable[RequestLike],
        request_config: Configs = None,
        metrics: Sequence[Metric] | None = None,
        *,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """With `return_exceptions`, an invalid or failed request's slot holds its error and the rest complete."""
        _refuse_keywords(kwargs, known=("request_config", "metrics", "use_tqdm", "return_exceptions"))
        metrics = _checked_metrics(metrics)
        self._require_usable()
        results: dict[int, Any] = {}
        prepared: dict[int, PreparedRequest] = {}
        for index, arguments in enumerate(pair_with_configs(infer_requests, request_config)):
            try:
                prepared[index] = self._prepare(*arguments)
            except (InvalidRequestError, UnsupportedError) as error:
                if not return_exceptions:
                    raise type(error)(f"request {index}: {error}") from error.__cause__
                results[index] = error

        awaited = sum(not request.stream for request in prepared.values())
        with Collector(metrics, awaited > 1 if use_tqdm is None else use_tqdm and awaited > 0, awaited) as collector:
            for index, handle in zip(prepared, self._launch(list(prepared.values())), strict=True):
                if prepared[index].stream:
                    results[index] = ChunkStream(handle, metrics)
                else:
                    collector.add(index, handle)
            results.update(collector.drain())
        ordered = [results[index] for index in range(len(results))]
        if not return_exceptions:
            raise_failures(ordered)
        return ordered

    async def infer_async(self, infer_request: RequestLike, request_config: ConfigLike = None, **kwargs: Any) -> Any:
        _refuse_keywords(kwargs, known=("request_config",))
        self._require_usable()
        prepared = await asyncio.to_thread(self._prepare, infer_request, request_config)
        (handle,) = self._launch([prepared])
        return ChunkStream(handle) if prepared.stream else await handle

    def infer_iter(
        self,
        infer_requests: Iterable[RequestLike],
        request_config: Configs = None,
        metrics: Sequence[Metric] | None = None,
        *,
        use_tqdm: bool = False,
        max_in_flight: int = 512,
    ) -> Iterator[tuple[int, Outcome]]:
        """Yields `(index, response or error)` as each request finishes, reading at most `max_in_flight` ahead."""
        if max_in_flight < 1:
            raise InvalidRequestError(f"max_in_flight must be at least 1, not {max_in_flight}")
        pairs = pair_with_configs(infer_requests, request_config)
        total = len(infer_requests) if isinstance(infer_requests, Sized) else None
        with Collector(_checked_metrics(metrics), use_tqdm, total) as collector:
            try:
                for index, arguments in enumerate(pairs):
                    self._require_usable()
                    collector.add(index, self._launch_unless_invalid(*arguments))
                    yield from collector.drain(down_to=max_in_flight - 1)
            except Exception:  # the input broke off, or the engine died: what is under way is still handed over
                yield from collector.drain()
                raise
            yield from collector.drain()

    def tokenize(self, value: RequestLike) -> list[int]:
        """The ids of a bare text, with no special token added; or of a request, as the model would get them."""
        encoder = self._token_preparer().encoder
        return encoder.encode_text(value) if isinstance(value, str) else encoder.encode(encoder.to_request(value))[0]

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        checked = InferRequest(prompt_token_ids=token_ids).prompt_token_ids or []
        preparer = self._token_preparer()
        preparer.check_ids("token_ids", checked)
        return preparer.vocabulary.decode(checked, skip_special_tokens)

    def _token_preparer(self) -> TokenPreparer:
        if not isinstance(self._preparer, TokenPreparer):
            raise UnsupportedError("this engine has no tokenizer; load it with tokenizer=")
        return self._preparer

    def _prepare(self, request: RequestLike, config: ConfigLike, repeats: RepeatSeeds | None = None) -> PreparedRequest:
        prepared = self._preparer.prepare(request, config, repeats)
        self.check_request(prepared)
        return prepared

    def _launch_unless_invalid(self, *arguments: Any) -> InferHandle | InferError:
        try:
            prepared = self._prepare(*arguments)
            if prepared.stream:
                raise InvalidRequestError("infer_iter yields whole responses; for stream=True use infer or submit")
        except (InvalidRequestError, UnsupportedError) as error:
            return error
        return self._launch([prepared])[0]

    def _launch(self, requests: Sequence[PreparedRequest]) -> list[InferHandle]:
        vocabulary = self._preparer.vocabulary if isinstance(self._preparer, TokenPreparer) else None
        generations = [Generation(request, vocabulary, self.info.model) for request in requests]
        handles = [InferHandle(generation, self) for generation in generations]
        self.start(generations)
        return handles

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineError("an engine does not survive a fork; load one in this process, or start it with spawn")

    def _require_usable(self) -> None:
        self._require_own_process()
        if self._closed:
            raise EngineError("the engine is closed")


def _refuse_keywords(keywords: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in keywords:
        raise InvalidRequestError(unknown_name("keyword argument", name, known))


def _checked_metrics(metrics: Sequence[Metric] | None) -> list[Metric]:
    """Checked first, since a metric that fails later would cost the batch its results."""
    if metrics is None:
        return []
    if not isinstance(metrics, Sequence) or any(isinstance(m, type) or not hasattr(m, "update") for m in metrics):
        raise InvalidRequestError("metrics must be a list of Metric objects, such as [InferStats()]")
    return list(metrics)
