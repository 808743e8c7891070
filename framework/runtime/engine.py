"""`infer`, `infer_async` and the rest, written once for every backend."""

import asyncio
import dataclasses
import functools
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from framework.contract import ms_swift
from framework.contract.base import BaseInferEngine
from framework.contract.capabilities import Capabilities
from framework.contract.errors import EngineError, InferError, InvalidRequestError, UnsupportedError, unknown_name
from framework.contract.metrics import Metric
from framework.contract.options import EngineOptions
from framework.contract.pooling import Pooled, PoolingConfig, PoolingInput
from framework.contract.reports import EngineInfo, EngineStats
from framework.contract.requests import ConfigLike, InferRequest, RequestLike, require_list
from framework.contract.responses import Score
from framework.contract.seeds import RepeatSeeds
from framework.pipeline.output.generation import Generation
from framework.pipeline.pooling.finishing import as_pooled
from framework.pipeline.pooling.inputs import PoolingPreparer
from framework.pipeline.pooling.pooler import wrong_task
from framework.pipeline.prepare.preparer import (
    ModelText,
    PreparedRequest,
    Preparer,
    TextPreparer,
    TokenPreparer,
    for_model,
)
from framework.pipeline.prepare.support import Support
from framework.runtime.batch import Collector, Configs, Outcome, pair_with_configs, raise_failures
from framework.runtime.changes import PauseMode, RunningRequests, SleepLevel
from framework.runtime.fingerprint import fingerprint_of
from framework.runtime.handle import ChunkStream, InferHandle, require_process
from framework.runtime.lanes import prepare_in_lane, run_in_lane, size_of
from framework.runtime.pooling import PoolingMethods
from framework.runtime.scoring import Pair, Scoring, shares
from framework.runtime.search.driver import Searches


class InferEngine(BaseInferEngine, PoolingMethods, ms_swift.EngineNames):
    """A backend subclasses this and supplies `start`. Any number of threads and event loops may share one engine."""

    steered = False  # whether the backend writes through `framework.decoding`
    takes_searches = False  # whether `start` takes num_beams and best_of whole, and not as rounds of plain requests

    def __init__(
        self, info: EngineInfo, capabilities: Capabilities, text: ModelText | None, options: EngineOptions
    ) -> None:
        """With no `text`, the backend gets prompts as they were written, and answers with `emit_text`."""
        self.info = info
        self.capabilities = for_model(capabilities, text, self.steered) if text else capabilities
        support = Support(info.backend, self.capabilities, refuse_inexact=options.on_inexact == "error")
        # An engine in front of this one takes it over, so that a prompt means the same to both.
        self.preparer: Preparer = (
            TokenPreparer(text, options, support, self.steered) if text else TextPreparer(options, support)
        )
        self._engine_options = options
        self._searches = Searches()
        self._process = os.getpid()
        self._closed = False

    @abstractmethod
    def start(self, generations: Sequence[Generation]) -> None:
        """For backends: begins work on requests that arrived together, and returns at once.

        Each must get `emit` until it says to stop, or `fail`. One that becomes `done` by itself was cancelled.
        """

    def check_request(self, request: PreparedRequest) -> None:
        """For backends: raises InvalidRequestError or UnsupportedError to refuse a request before any work."""

    def adapt_request(self, request: PreparedRequest) -> PreparedRequest:
        """For backends: a request that has passed `check_request`, as `start` is to get it. It too may refuse."""
        return request

    def new_generation(self, request: PreparedRequest) -> Generation:
        """For an engine in front of others, which may have a subclass of its own."""
        return Generation(request, self.preparer.vocabulary, self.info.model)

    def new_handle(self, generation: Generation) -> InferHandle:
        """Likewise. It is called before `start`."""
        return InferHandle(generation, self)

    def require_usable(self) -> None:
        """For backends: raises EngineError if the engine is closed, or this process is a forked child."""
        require_process(self._process)
        if self._closed:
            raise EngineError("the engine is closed")

    @abstractmethod
    def stats(self) -> EngineStats: ...

    @property
    def model_text(self) -> ModelText | None:
        """The tokenizer, the context and so on; None where a server keeps them to itself."""
        return self.preparer.text

    def __repr__(self) -> str:
        if not hasattr(self, "info"):  # it is still loading
            return super().__repr__()
        facts = self.info.model_dump(include={"backend", "model", "device", "dtype"}, exclude_none=True)
        return f"<{type(self).__name__} {' '.join(f'{name}={value}' for name, value in facts.items())}>"

    @property
    def weight_version(self) -> int | None:
        """How many updates the weights have had; None where the backend cannot tell."""
        return None

    @property
    def adapters(self) -> Mapping[str, str]:
        """The names of the loaded adapters, each with a digest of its content."""
        return {}

    def fingerprint(self) -> dict[str, Any]:
        """All that decides this engine's answers, as JSON. A job records it, and resumes only on an equal one."""
        return fingerprint_of(self, self.info, self._engine_options, self.preparer, self.weight_version)

    def flush_cache(self) -> None:
        """Forgets every cached prefix."""
        raise UnsupportedError(f"the {self.info.backend} backend cannot flush its cache")

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        """Takes a state dict, named tensors, a model or a folder, all or nothing. Returns the new `weight_version`.

        Requests made before it finish on the old weights, and those made meanwhile wait for the new. With `running` as
        "recompute" or "keep", they go on under the new weights, with their cache computed again or kept.
        """
        raise UnsupportedError(f"the {self.info.backend} backend cannot update its weights")

    def sleep(self, level: SleepLevel = 1) -> None:
        """Lets the requests made so far finish, then gives the KV memory back. Until `wake`, requests fail.

        Level 2 also gives up the weights, which `update_weights` must then bring back.
        """
        raise UnsupportedError(f"the {self.info.backend} backend cannot sleep")

    def wake(self) -> None:
        raise UnsupportedError(f"the {self.info.backend} backend cannot sleep")

    @property
    def is_sleeping(self) -> bool:
        return False

    def pause(self, mode: PauseMode = "keep") -> None:
        """Holds new requests until `resume`. Running ones stop where they are, finish ("wait") or fail ("abort")."""
        raise UnsupportedError(f"the {self.info.backend} backend cannot pause")

    def resume(self) -> None:
        raise UnsupportedError(f"the {self.info.backend} backend cannot pause")

    @property
    def is_paused(self) -> bool:
        return False

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        """Gives a LoRA adapter a name for `InferRequest.adapter`, replacing any that had it.

        `source` is a folder, a hub id, a PeftModel, or a state dict whose LoraConfig is `config`.
        """
        raise UnsupportedError(f"the {self.info.backend} backend cannot load adapters")

    def unload_adapter(self, name: str) -> None:
        """Requests that were already made with it still finish with it."""
        raise UnsupportedError(f"the {self.info.backend} backend cannot load adapters")

    def close(self) -> None:
        self._closed = True

    def submit(self, infer_request: RequestLike, request_config: ConfigLike = None) -> InferHandle:
        """Checks and starts one request, without waiting for it."""
        self.require_usable()
        return self._launch([dataclasses.replace(self._prepare(infer_request, request_config), live=True)])[0]

    def infer(
        self,
        infer_requests: Iterable[RequestLike],
        request_config: Configs = None,
        metrics: Sequence[Metric] | None = None,
        *,
        use_tqdm: bool | None = None,
        return_exceptions: bool | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """With `return_exceptions`, an invalid or failed request's slot holds its error and the rest complete."""
        _refuse_keywords(kwargs, known=("request_config", "metrics", "use_tqdm", "return_exceptions"))
        return_exceptions = not self.strict if return_exceptions is None else return_exceptions
        metrics = _checked_metrics(metrics)
        self.require_usable()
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
        self.require_usable()
        prepared = await prepare_in_lane(self._prepare, infer_request, request_config)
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
                    self.require_usable()
                    collector.add(index, self._launch_unless_invalid(*arguments))
                    yield from collector.drain(down_to=max_in_flight - 1)
            except Exception:  # the input broke off, or the engine died: what is under way is still handed over
                yield from collector.drain()
                raise
            yield from collector.drain()

    def score(
        self,
        pairs: Iterable[Pair],
        *,
        temperature: float | None = None,
        top_logprobs: int = 0,
        use_tqdm: bool = False,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """A `Score` for each (context, continuation). Each is raw text or ids; a context may also be a request."""
        self.require_usable()
        scoring = Scoring(self._token_preparer(), self._prepare, temperature, top_logprobs)
        requests = scoring.plan(pairs, return_exceptions)
        with Collector((), use_tqdm, len(requests)) as collector:
            for number, handle in enumerate(self._launch(requests)):
                collector.add(number, handle)
            for number, outcome in collector.drain():
                scoring.record(number, outcome)
        return scoring.ordered(return_exceptions)

    async def score_async(
        self,
        pairs: Iterable[Pair],
        *,
        temperature: float | None = None,
        top_logprobs: int = 0,
        return_exceptions: bool = False,
    ) -> list[Any]:
        self.require_usable()
        scoring = Scoring(self._token_preparer(), self._prepare, temperature, top_logprobs)
        handles = self._launch(await asyncio.to_thread(scoring.plan, pairs, return_exceptions))
        try:
            for number, handle in enumerate(handles):
                try:
                    scoring.record(number, await handle)
                except InferError as error:
                    scoring.record(number, error)
        finally:
            for handle in handles:
                handle.cancel()
        return scoring.ordered(return_exceptions)

    def label_probabilities(
        self, contexts: Iterable[Any], labels: Sequence[str | int], *, normalize: bool = True
    ) -> list[dict[Any, float]]:
        """For each context, how likely each label is to follow: text, or a token id. They sum to 1 if `normalize`."""
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        is_list = isinstance(labels, list | tuple) and all(isinstance(label, str | int) for label in labels)
        if isinstance(contexts, str | Mapping | InferRequest) or not (is_list and labels):
            raise InvalidRequestError("expected a list of contexts, and a list of labels that are texts or token ids")
        require_list(contexts, "contexts")
        labels = list(dict.fromkeys(labels))
        continuations = [label if isinstance(label, str) else [label] for label in labels]
        scoring = Scoring(self._token_preparer(), self._prepare, None, 0)
        scores: list[Score] = self.score([pair for each in contexts for pair in scoring.aligned(each, continuations)])
        groups = (scores[first : first + len(labels)] for first in range(0, len(scores), len(labels)))
        return [dict(zip(labels, shares(group, normalize), strict=True)) for group in groups]

    def run_pooling(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool, use_tqdm: bool
    ) -> list[Pooled | InferError]:
        started = self._launch_valid(self._prepare_pooling(inputs, config, return_exceptions))
        with Collector((), use_tqdm, len(started)) as collector:
            for index, pending in enumerate(started):
                collector.add(index, pending)
            results = {index: as_pooled(outcome) for index, outcome in collector.drain()}
        return [results[index] for index in range(len(results))]

    async def run_pooling_async(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool
    ) -> list[Pooled | InferError]:
        prepare = functools.partial(self._prepare_pooling, inputs, config, return_exceptions)
        size = size_of([[vars(each) if isinstance(each, InferRequest) else each for each in inputs]])
        started = self._launch_valid(await run_in_lane(prepare, size))
        results: list[Pooled | InferError] = []
        try:
            for pending in started:
                try:
                    results.append(as_pooled(await pending) if isinstance(pending, InferHandle) else pending)
                except InferError as error:
                    results.append(error)
        finally:
            for pending in started:
                if isinstance(pending, InferHandle):
                    pending.cancel()
        return results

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
        if not isinstance(self.preparer, TokenPreparer):
            raise UnsupportedError("this engine has no tokenizer; load it with tokenizer=")
        return self.preparer

    def _prepare(self, request: RequestLike, config: ConfigLike, repeats: RepeatSeeds | None = None) -> PreparedRequest:
        prepared = self.preparer.prepare(request, config, repeats)
        self.check_request(prepared)
        return self.adapt_request(prepared)

    def _prepare_pooling(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool
    ) -> list[PreparedRequest | InferError]:
        self.require_usable()
        if self.model_text is None:
            raise UnsupportedError(f"the {self.info.backend} backend cannot {config.task}")
        if self._pooling_preparer is None:
            raise wrong_task("generate", config.task)
        self._pooling_preparer.check(config)
        prepared: list[PreparedRequest | InferError] = []
        for index, value in enumerate(inputs):
            try:
                self.check_request(request := self._pooling_preparer.prepare(value, config))
                prepared.append(request)
            except (InvalidRequestError, UnsupportedError) as error:
                if not return_exceptions:
                    raise type(error)(f"input {index}: {error}") from error.__cause__
                prepared.append(error)
        return prepared

    @functools.cached_property
    def _pooling_preparer(self) -> PoolingPreparer | None:
        preparer = self._token_preparer()
        return PoolingPreparer(preparer, preparer.text.pooler) if preparer.text.pooler else None

    def _launch_valid(self, requests: Sequence[PreparedRequest | InferError]) -> list[InferHandle | InferError]:
        handles = iter(self._launch([each for each in requests if not isinstance(each, InferError)]))
        return [each if isinstance(each, InferError) else next(handles) for each in requests]

    def _launch_unless_invalid(self, *arguments: Any) -> InferHandle | InferError:
        try:
            prepared = self._prepare(*arguments)
            if prepared.stream:
                raise InvalidRequestError("infer_iter yields whole responses; for stream=True use infer or submit")
        except (InvalidRequestError, UnsupportedError) as error:
            return error
        return self._launch([prepared])[0]

    def _launch(self, requests: Sequence[PreparedRequest]) -> list[InferHandle]:
        generations = [self.new_generation(request) for request in requests]
        handles = [self.new_handle(generation) for generation in generations]
        if self.takes_searches:
            self.start(generations)
        else:
            self._searches.start(generations, self.start, self.preparer.vocabulary, self.info.model)
        return handles


def _refuse_keywords(keywords: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in ms_swift.without_adapter_request(keywords):
        raise InvalidRequestError(unknown_name("keyword argument", name, known))


def _checked_metrics(metrics: Sequence[Metric] | None) -> list[Metric]:
    """Checked first, since a metric that fails later would cost the batch its results."""
    if metrics is None:
        return []
    if not isinstance(metrics, Sequence) or any(isinstance(m, type) or not hasattr(m, "update") for m in metrics):
        raise InvalidRequestError("metrics must be a list of Metric objects, such as [InferStats()]")
    return list(metrics)
