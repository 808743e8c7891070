"""A controller with its workers. It is an engine too."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from typing import Any, overload

from pydantic import Field

from framework import (
    BaseInferEngine,
    EngineInfo,
    EngineStats,
    InferEngine,
    InferRequest,
    InvalidRequestError,
    UnsupportedError,
)
from framework.backend import (
    AsyncEngine,
    EngineOptions,
    Generation,
    LoopThread,
    PreparedRequest,
    RunningRequests,
    SleepLevel,
    StrictModel,
    as_engine,
    check_change,
)
from framework_scaffolding.controller import Controller, ControllerLike, Result
from framework_scaffolding.fingerprint import controller_fingerprint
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
        if not isinstance(given.get(GENERATION), BaseInferEngine):
            raise InvalidRequestError(f"workers must be an engine, or a dict that has one under {GENERATION!r}")
        self._inner = inner = as_engine(given[GENERATION])
        by_role = {"judge": inner} | {role: _worker(each) for role, each in (given | {GENERATION: inner}).items()}
        borrowed = [inner, *(by_role[role] for role, each in given.items() if not isinstance(each, str | os.PathLike))]
        if isinstance(controller, Controller):
            controller.add_workers(by_role)
        by_role = {role: _worker(each) for role, each in by_role.items()}  # the controller may have added some
        self._controller, self._by_role = controller, by_role
        self._given = list(given.values())
        self._loaded = [each for each in by_role.values() if all(each is not other for other in borrowed)]
        pool = Workers(by_role)
        self._solver = Solver(controller, pool, limits.max_parallel_requests, limits.timeout)
        with LoopThread("framework-controller") as loop:
            loop.at_close(pool.close)
            super().__init__(loop, self._solver, _info(controller, by_role), inner.capabilities, None, EngineOptions())
        self.preparer, self.steered = inner.preparer, inner.steered  # a prompt means here exactly what it means there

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
        self._inner.check_request(request)

    def new_handle(self, generation: Generation) -> ControllerHandle:
        return ControllerHandle(generation, self, self._solver.expect(generation))

    def stats(self) -> EngineStats:
        """The generation engine's, with the problems that have no turn yet counted as waiting."""
        own = super().stats()
        inner = EngineStats(running=own.running)
        with contextlib.suppress(UnsupportedError):
            inner = self._inner.stats()
        return inner.model_copy(update={"waiting": inner.waiting + own.waiting, "controllers": own.running})

    def fingerprint(self) -> dict[str, Any]:
        return controller_fingerprint(self._controller, self._by_role)

    def flush_cache(self) -> None:
        self._usable_inner().flush_cache()

    def score(self, pairs: Iterable[Any], **kwargs: Any) -> list[Any]:
        return self._usable_inner().score(pairs, **kwargs)

    async def score_async(self, pairs: Iterable[Any], **kwargs: Any) -> list[Any]:
        return await self._usable_inner().score_async(pairs, **kwargs)

    @property
    def weight_version(self) -> int | None:
        return self._inner.weight_version

    @property
    def adapters(self) -> Mapping[str, str]:
        return self._inner.adapters

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        check_change(running=running)
        if running != "finish":
            raise UnsupportedError("a controller chooses among whole samples, so its problems finish before an update")
        return self._change(self._usable_inner().update_weights, weights)

    def sleep(self, level: SleepLevel = 1) -> None:
        self._change(self._usable_inner().sleep, *([] if level == 1 else [level]))

    @property
    def is_sleeping(self) -> bool:
        return self._inner.is_sleeping

    def wake(self) -> None:
        self._usable_inner().wake()

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        self._change(functools.partial(self._usable_inner().load_adapter, config=config), name, source)

    def unload_adapter(self, name: str) -> None:
        self._change(self._usable_inner().unload_adapter, name)

    def close(self) -> None:
        super().close()
        _close(self._loaded)

    def shutdown(self, shutdown_workers: bool = False) -> None:
        self.close()
        if shutdown_workers:
            _close(self._given)

    def _change(self, method: Callable[..., Result], *arguments: Any) -> Result:
        return self.between_requests(lambda: asyncio.to_thread(method, *arguments))

    def _usable_inner(self) -> InferEngine:
        self.require_usable()
        return self._inner


def _worker(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        return RewardModel(given)
    return as_engine(given) if isinstance(given, BaseInferEngine) else given


def _close(workers: Iterable[Any]) -> None:
    for worker in workers:
        if isinstance(worker, BaseInferEngine | RewardModel):
            worker.close()


def _info(controller: ControllerLike, by_role: Mapping[str, Any]) -> EngineInfo:
    inner = by_role[GENERATION].info.model_dump()
    engines = [each for each in by_role.values() if isinstance(each, InferEngine)]
    own = {
        "backend": "controller",
        "version": version("framework-infer"),
        "model": inner["model"] or "unknown",
        "controller": name_of(controller),
        "controller_arguments": arguments_of(controller),
        "inner_backend": inner["backend"],
        "inner_version": inner["version"] or None,
        "batch_invariant": all(each.info.batch_invariant for each in engines),
    }
    return EngineInfo.model_validate(inner | own)
