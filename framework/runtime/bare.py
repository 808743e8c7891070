"""Any engine as an InferEngine, so that what is built on engines need not ask which kind it has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from framework.contract.base import BaseInferEngine
from framework.contract.capabilities import FEATURES, NEUTRAL_VALUES, Capabilities
from framework.contract.errors import BatchError, InferError, InvalidRequestError, UnsupportedError
from framework.contract.metrics import Metric
from framework.contract.options import EngineOptions
from framework.contract.pooling import PoolingConfig, PoolingInput
from framework.contract.reports import EngineInfo, EngineStats
from framework.contract.requests import ConfigLike, RequestLike
from framework.pipeline.output.generation import Generation
from framework.pipeline.prepare.preparer import ModelText
from framework.runtime.batch import Configs, Outcome, pair_with_configs
from framework.runtime.changes import PauseMode, RunningRequests, SleepLevel
from framework.runtime.engine import InferEngine
from framework.runtime.fingerprint import fingerprint_of
from framework.runtime.handle import InferHandle

# Nothing is promised, and nothing is known to be refused.
_UNSTATED = Capabilities(inexact=dict.fromkeys([*NEUTRAL_VALUES, *FEATURES], "the engine does not say"))


def as_engine(engine: object) -> InferEngine:
    """An InferEngine as it is, and any other BaseInferEngine in a `BareEngine`."""
    if isinstance(engine, InferEngine):
        return engine
    if not isinstance(engine, BaseInferEngine):
        raise InvalidRequestError(f"expected a loaded engine, not {type(engine).__name__}; see load_engine")
    return BareEngine(engine)


class BareEngine(InferEngine):
    """Passes requests on as they were written. A method that the wrapped engine lacks raises UnsupportedError."""

    def __init__(self, wrapped: BaseInferEngine) -> None:
        self.wrapped = wrapped
        unknown = {"backend": type(wrapped).__name__, "version": "", "model": "", "max_model_len": 0}
        told = getattr(wrapped, "info", None)
        names = [*EngineInfo.model_fields, *getattr(told, "__dict__", ()), *(getattr(told, "model_extra", None) or ())]
        known = {name: value for name in names if (value := getattr(told, name, None)) is not None}
        super().__init__(EngineInfo.model_validate(unknown | known), Capabilities.everything(), None, EngineOptions())
        stated = getattr(wrapped, "capabilities", None)
        self.capabilities = stated if isinstance(stated, Capabilities) else _UNSTATED
        self.steered = getattr(wrapped, "steered", False)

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
        given: dict[str, Any] = {"use_tqdm": use_tqdm, "metrics": metrics}
        keywords = {name: value for name, value in given.items() if value is not None} | kwargs

        def infer(requests: Any, config: Any) -> list[Any]:
            return self.wrapped.infer(requests, config, **keywords)

        if not return_exceptions:
            return infer(infer_requests, request_config)
        results: list[Any] = []
        for request, config, _ in pair_with_configs(infer_requests, request_config):  # so that each fails alone
            try:
                results += infer([request], config)
            except BatchError as error:
                results.append(next((each for each in error.results if isinstance(each, InferError)), error))
            except InferError as error:
                results.append(error)
        return results

    async def infer_async(self, infer_request: RequestLike, request_config: ConfigLike = None, **kwargs: Any) -> Any:
        return await self.wrapped.infer_async(infer_request, request_config, **kwargs)

    def infer_iter(
        self,
        infer_requests: Iterable[RequestLike],
        request_config: Configs = None,
        metrics: Sequence[Metric] | None = None,
        *,
        use_tqdm: bool = False,
        max_in_flight: int = 512,
    ) -> Iterator[tuple[int, Outcome]]:
        """One at a time, since it has no handles to wait on."""
        for index, (request, config, _) in enumerate(pair_with_configs(infer_requests, request_config)):
            yield index, self.infer([request], config, metrics, use_tqdm=False, return_exceptions=True)[0]

    def start(self, generations: Sequence[Generation]) -> None:
        raise self._lacks("has no handles")

    def submit(self, infer_request: RequestLike, request_config: ConfigLike = None) -> InferHandle:
        raise self._lacks("has no handles")

    @property
    def model_text(self) -> ModelText | None:
        return getattr(self.wrapped, "model_text", None) if hasattr(self.wrapped, "tokenize") else None

    @property
    def weight_version(self) -> int | None:
        return getattr(self.wrapped, "weight_version", None)

    @property
    def adapters(self) -> Mapping[str, str]:
        return getattr(self.wrapped, "adapters", {})

    def fingerprint(self) -> dict[str, Any]:
        if hasattr(self.wrapped, "fingerprint"):
            return {"backend": self.info.backend, **self.wrapped.fingerprint()}
        return fingerprint_of(self.wrapped, self.info, EngineOptions(), self.preparer, self.weight_version)

    def stats(self) -> EngineStats:
        stats: EngineStats = self._own("stats", "reports no stats")()
        return stats

    def flush_cache(self) -> None:
        self._own("flush_cache", "cannot flush its cache")()

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        update = self._own("update_weights", "cannot update its weights")
        version: int = update(weights, **_unless_default(running=(running, "finish")))
        return version

    def sleep(self, level: SleepLevel = 1) -> None:
        self._own("sleep", "cannot sleep")(**_unless_default(level=(level, 1)))

    def wake(self) -> None:
        self._own("wake", "cannot sleep")()

    @property
    def is_sleeping(self) -> bool:
        return getattr(self.wrapped, "is_sleeping", False)

    def pause(self, mode: PauseMode = "keep") -> None:
        self._own("pause", "cannot pause")(**_unless_default(mode=(mode, "keep")))

    def resume(self) -> None:
        self._own("resume", "cannot pause")()

    @property
    def is_paused(self) -> bool:
        return getattr(self.wrapped, "is_paused", False)

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        self._own("load_adapter", "cannot load adapters")(name, source, **_unless_default(config=(config, None)))

    def unload_adapter(self, name: str) -> None:
        self._own("unload_adapter", "cannot load adapters")(name)

    def score(self, pairs: Iterable[Any], **kwargs: Any) -> list[Any]:
        return list(self._own("score", "cannot score")(pairs, **kwargs))

    async def score_async(self, pairs: Iterable[Any], **kwargs: Any) -> list[Any]:
        return list(await self._own("score_async", "cannot score")(pairs, **kwargs))

    def run_pooling(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool, use_tqdm: bool
    ) -> list[Any]:
        pool = self._own("pool", f"cannot {config.task}")
        return list(pool(inputs=inputs, return_exceptions=return_exceptions, **config.model_dump(exclude_unset=True)))

    async def run_pooling_async(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool
    ) -> list[Any]:
        pool, options = self._own("pool_async", f"cannot {config.task}"), config.model_dump(exclude_unset=True)
        return list(await pool(inputs=inputs, return_exceptions=return_exceptions, **options))

    def tokenize(self, value: RequestLike) -> list[int]:
        return list(self._own("tokenize", "has no tokenizer")(value))

    def detokenize(self, token_ids: Sequence[int], **kwargs: Any) -> str:
        return str(self._own("detokenize", "has no tokenizer")(token_ids, **kwargs))

    def close(self) -> None:
        super().close()
        self.wrapped.close()

    def _own(self, method: str, lack: str) -> Any:
        if not hasattr(self.wrapped, method):
            raise self._lacks(lack)
        return getattr(self.wrapped, method)

    def _lacks(self, lack: str) -> UnsupportedError:
        return UnsupportedError(f"the {self.info.backend} backend {lack}")


def _unless_default(**options: tuple[Any, Any]) -> dict[str, Any]:
    """Each is a value and its default. The wrapped engine need not know an option that is not used."""
    return {name: value for name, (value, default) in options.items() if value != default}
