"""A controller with its workers. It is an engine too."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from typing import Any, overload

from pydantic import Field

from framework import (
    BaseInferEngine,
    Capabilities,
    EngineInfo,
    EngineStats,
    InferEngine,
    InferRequest,
    InvalidRequestError,
    UnsupportedError,
)
from framework.backend import AsyncEngine, EngineOptions, Generation, LoopThread, PreparedRequest, StrictModel
from framework_scaffolding.controller import Controller, ControllerLike, Result
from framework_scaffolding.result import ControllerHandle, ScaffoldingResponse, ScaffoldingResult
from framework_scaffolding.reward import RewardModel
from framework_scaffolding.solver import Solver
from framework_scaffolding.specs import arguments_of, as_controller, name_of
from framework_scaffolding.tasks import GENERATION
from framework_scaffolding.workers import Workers


class Limits(StrictModel):
    max_parallel_requests: int = Field(default=64, ge=1)
    timeout: float | None = Field(default=None, gt=0)


class ScaffoldingLlm(AsyncEngine):
    """`workers` is one engine, or maps roles to engines, reward models and functions. They stay the caller's to close.

    At most `max_parallel_requests` problems run at once. One that has run for `timeout` seconds is stopped.
    """

    takes_searches = True  # num_beams and best_of go on to each of the controller's tasks

    def __init__(
        self,
        controller: ControllerLike | str,
        workers: BaseInferEngine | Mapping[str, Any],
        max_parallel_requests: int = 64,
        *,
        timeout: float | None = None,
    ) -> None:
        controller = as_controller(controller)
        limits = Limits(max_parallel_requests=max_parallel_requests, timeout=timeout)
        given = dict(workers) if isinstance(workers, Mapping) else {GENERATION: workers}
        if not isinstance(inner := given.get(GENERATION), BaseInferEngine):
            raise InvalidRequestError(f"workers must be an engine, or a dict that has one under {GENERATION!r}")
        by_role = {"judge": inner} | {
            role: RewardModel(each) if isinstance(each, str | os.PathLike) else each for role, each in given.items()
        }
        if isinstance(controller, Controller):
            controller.add_workers(by_role)
        self._inner = inner
        self._given = list(given.values())
        self._loaded = [each for each in by_role.values() if all(each is not other for other in self._given)]
        pool = Workers(by_role)
        self._solver = Solver(controller, pool, limits.max_parallel_requests, limits.timeout)
        capabilities = inner.capabilities if isinstance(inner, InferEngine) else Capabilities.everything()
        with LoopThread("framework-controller") as loop:
            loop.at_close(pool.close)
            super().__init__(loop, self._solver, _info(controller, by_role), capabilities, None, EngineOptions())
        if isinstance(inner, InferEngine):  # a prompt means here exactly what it means there
            self.preparer, self.steered = inner.preparer, inner.steered

    @overload
    def generate(self, prompts: str | InferRequest, request_config: Any = None) -> ScaffoldingResponse: ...

    @overload
    def generate(self, prompts: Iterable[Any], request_config: Any = None, **kwargs: Any) -> Any: ...

    def generate(self, prompts: Any, request_config: Any = None, **kwargs: Any) -> Any:
        """One response for one prompt, or a list for a list. `kwargs` are those of `infer`."""
        if isinstance(prompts, str | InferRequest | Mapping):
            return self.generate_async(prompts, request_config, **kwargs).result()
        return self.infer(prompts, request_config, **kwargs)

    def generate_async(self, prompt: Any, request_config: Any = None) -> ScaffoldingResult:
        """Checks and starts one problem, without waiting for it."""
        handle = self.submit(prompt, request_config)
        assert isinstance(handle, ControllerHandle)
        return ScaffoldingResult(handle)

    def check_request(self, request: PreparedRequest) -> None:
        if request.config.n > 1 and (request.config.num_beams > 1 or request.config.best_of):
            raise UnsupportedError("a controller runs once for each choice, so num_beams and best_of need n=1")
        if isinstance(self._inner, InferEngine):
            self._inner.check_request(request)

    def new_handle(self, generation: Generation) -> ControllerHandle:
        return ControllerHandle(generation, self, self._solver.expect(generation))

    def stats(self) -> EngineStats:
        """The generation engine's, with the problems that have no turn yet counted as waiting."""
        own = super().stats()
        inner = self._inner.stats() if isinstance(self._inner, InferEngine) else EngineStats(running=own.running)
        return inner.model_copy(update={"waiting": inner.waiting + own.waiting, "controllers": own.running})

    def flush_cache(self) -> None:
        self._full_inner().flush_cache()

    def score(self, pairs: Iterable[Any], **kwargs: Any) -> list[Any]:
        return self._full_inner().score(pairs, **kwargs)

    async def score_async(self, pairs: Iterable[Any], **kwargs: Any) -> list[Any]:
        return await self._full_inner().score_async(pairs, **kwargs)

    @property
    def weight_version(self) -> int | None:
        return self._inner.weight_version if isinstance(self._inner, InferEngine) else None

    @property
    def adapters(self) -> Mapping[str, str]:
        return self._inner.adapters if isinstance(self._inner, InferEngine) else {}

    def update_weights(self, weights: Any) -> int:
        return self._change(self._full_inner().update_weights, weights)

    def sleep(self) -> None:
        self._change(self._full_inner().sleep)

    def wake(self) -> None:
        self._full_inner().wake()

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        self._change(self._full_inner().load_adapter, name, source)

    def unload_adapter(self, name: str) -> None:
        self._change(self._full_inner().unload_adapter, name)

    def close(self) -> None:
        super().close()
        _close(self._loaded)

    def shutdown(self, shutdown_workers: bool = False) -> None:
        self.close()
        if shutdown_workers:
            _close(self._given)

    def _change(self, method: Callable[..., Result], *arguments: Any) -> Result:
        return self.between_requests(lambda: asyncio.to_thread(method, *arguments))

    def _full_inner(self) -> InferEngine:
        self.require_usable()
        if not isinstance(self._inner, InferEngine):
            raise UnsupportedError("the generation engine can only generate")
        return self._inner


def _close(workers: Iterable[Any]) -> None:
    for worker in workers:
        if isinstance(worker, BaseInferEngine):
            worker.close()


def _info(controller: ControllerLike, by_role: Mapping[str, Any]) -> EngineInfo:
    engine = by_role[GENERATION]
    unknown = {"backend": type(engine).__name__, "model": "unknown", "max_model_len": 0}
    inner = engine.info.model_dump() if isinstance(engine, InferEngine) else unknown
    engines = [each for each in by_role.values() if isinstance(each, BaseInferEngine)]
    own = {
        "backend": "controller",
        "version": version("framework-infer"),
        "controller": name_of(controller),
        "controller_arguments": arguments_of(controller),
        "inner_backend": inner["backend"],
        "inner_version": inner.get("version"),
        "batch_invariant": all(isinstance(each, InferEngine) and each.info.batch_invariant for each in engines),
    }
    return EngineInfo.model_validate(inner | own)
