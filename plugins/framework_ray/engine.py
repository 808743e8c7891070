"""The ray backend. It checks and settles each request here, and a replica answers it."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import ray

from framework import (
    EngineError,
    EngineInfo,
    EngineStats,
    InferEngine,
    InvalidRequestError,
    LoadError,
    list_backends,
)
from framework.backend import (
    EngineOptions,
    Generation,
    LoopThread,
    PauseMode,
    PreparedRequest,
    RunningRequests,
    SleepLevel,
    check_change,
    unknown_name,
)
from framework_ray.changes import Change, adapter_change, weights_change
from framework_ray.options import RayOptions
from framework_ray.placement import place
from framework_ray.pool import Pool
from framework_ray.relay import Relayed, packed_order
from framework_ray.replica import ReplicaLostError
from framework_ray.session import connected
from framework_ray.starter import Starter
from framework_ray.wire import unpack

_ASLEEP, _PAUSED = frozenset(["sleep"]), frozenset(["pause"])


class RayEngine(InferEngine):
    takes_searches = True  # a replica runs the rounds

    def __init__(self, model: Any, /, **given: Any) -> None:
        options = RayOptions.split(given)
        shared = EngineOptions(**{k: v for k, v in options.inner_options.items() if k in EngineOptions.model_fields})
        if options.address is None and options.inner_backend not in (known := ["auto", *list_backends()]):
            raise InvalidRequestError(unknown_name("inner_backend", options.inner_backend, known))

        with contextlib.ExitStack() as stack:
            is_local = stack.enter_context(connected(options.address))
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            placement = place(options, nodes, may_grow=not is_local)
            self._loop = LoopThread("framework-ray")
            stack.callback(self._loop.close)
            starter = Starter(model, options, placement)
            self._pool = Pool(self._loop, starter, options.requests_per_replica)
            self._loop.at_close(self._pool.close)
            try:
                replicas, inner = self._loop.call(starter.start_all)
                text = unpack(self._loop.call(functools.partial(replicas[0].ask, "model_text")))
            except ReplicaLostError as error:
                raise LoadError(f"a replica died while it loaded: {error}") from None
            own = {"backend": "ray", "inner_backend": inner.info.backend, "replicas": placement.replicas}
            if isinstance(model, str | os.PathLike):
                own["model"] = os.fspath(model)
            self._counts_updates = inner.weight_version is not None
            self.steered = inner.steered
            super().__init__(EngineInfo.model_validate(dict(inner.info) | own), inner.capabilities, text, shared)
            self._loop.call(functools.partial(self._pool.open, replicas, inner.adapters))
            self._release = weakref.finalize(self, _release, stack.pop_all(), os.getpid())
        atexit.register(self._release)  # now, so that it runs before Ray's own shutdown

    @property
    def weight_version(self) -> int | None:
        return self._pool.history.updates if self._counts_updates else None

    @property
    def adapters(self) -> dict[str, str]:
        return dict(self._pool.adapters)

    def check_request(self, request: PreparedRequest) -> None:
        if (name := request.source.adapter) is not None and self.steered and name not in self.adapters:
            raise InvalidRequestError(unknown_name("adapter", name, self.adapters) + "; load_adapter adds one")
        if request.config.logits_processors or request.source.chat_template_kwargs:
            packed_order(request)  # the rest is plain data

    def start(self, generations: Sequence[Generation]) -> None:
        self._loop.soon(functools.partial(self._pool.add, cast("Sequence[Relayed]", generations)))

    def new_generation(self, request: PreparedRequest) -> Relayed:
        return Relayed(request, self.info.model)

    def require_usable(self) -> None:
        super().require_usable()
        if self._pool.end is not None:
            raise EngineError(str(self._pool.end))

    def stats(self) -> EngineStats:
        """The sum over the live replicas, which `replicas` lists."""
        self.require_usable()
        return self._loop.call(self._pool.stats)

    def fingerprint(self) -> dict[str, Any]:
        """A replica's, so that a job can move between one machine and a cluster."""
        self.require_usable()
        return self._loop.call(self._pool.fingerprint)

    def flush_cache(self) -> None:
        self.require_usable()
        self._loop.call(self._pool.flush_cache)

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        self.require_usable()
        check_change(running=running)
        change = weights_change(weights)
        self._change(change if running == "finish" else replace(change, options={"running": running}, drains=False))
        return self._pool.history.updates

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        self.require_usable()
        self._change(adapter_change(name, source, config))

    def unload_adapter(self, name: str) -> None:
        self._change(Change("unload_adapter", (name,), frozenset([f"adapter {name}"])))

    def sleep(self, level: SleepLevel = 1) -> None:
        check_change(level=level)
        self._change(Change("sleep", sets=_ASLEEP, options={} if level == 1 else {"level": level}))

    def wake(self) -> None:
        self._change(Change("wake", sets=_ASLEEP))

    def pause(self, mode: PauseMode = "keep") -> None:
        self.require_usable()
        check_change(mode=mode)
        self._change(Change("pause", sets=_PAUSED, drains=mode == "wait"))
        if mode == "abort":
            self._loop.call(self._pool.abort)
            # The replicas may not have heard of those cancels yet.
            self._change(Change("pause", sets=_PAUSED, options={"mode": mode}, drains=False))

    def resume(self) -> None:
        self._change(Change("resume", sets=_PAUSED, drains=False))

    @property
    def is_paused(self) -> bool:
        return self._pool.is_paused

    @property
    def is_sleeping(self) -> bool:
        return self._pool.history.latest("sleep", "wake") == "sleep"

    def close(self) -> None:
        super().close()
        self._release()
        atexit.unregister(self._release)

    def _change(self, change: Change) -> None:
        self.require_usable()
        self._loop.call(functools.partial(self._pool.change, change))


def _release(held: contextlib.ExitStack, process: int) -> None:
    if os.getpid() == process:  # a forked child must not end its parent's Ray
        held.close()
