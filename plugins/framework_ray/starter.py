"""Starting replicas, so that all run the same backend, revision, dtype and context."""

import asyncio
import logging
from typing import Any

from framework import EngineInfo, LoadError
from framework_ray.options import RayOptions, absolute
from framework_ray.placement import Placement
from framework_ray.replica import Replica
from framework_ray.wire import Description

logger = logging.getLogger("framework.ray")

_SHARED = ("backend", "revision", "dtype", "max_model_len")


class Starter:
    def __init__(self, model: Any, options: RayOptions, placement: Placement) -> None:
        self._model, self._options, self._placement = absolute(model), options, placement
        self._replicas: set[Replica] = set()
        self._info: EngineInfo | None = None

    async def start_all(self) -> tuple[list[Replica], Description]:
        """They load at once. One that resolves an option otherwise, on other hardware, loads again."""
        replicas = await asyncio.gather(*(self._place() for _ in range(self._placement.replicas)))
        loaded = await asyncio.gather(*map(self._load, replicas))
        model = min(loaded, key=lambda each: each.info.max_model_len)
        self._info = model.info
        await asyncio.gather(*map(self._conform, replicas, loaded))
        for level, message in model.logged:
            logger.log(level, "%s", message)
        return replicas, model

    async def start_one(self) -> Replica:
        replica = await self._place()
        try:
            await self._conform(replica, await self._load(replica))
        except BaseException:
            self.discard(replica)
            raise
        return replica

    def discard(self, replica: Replica) -> None:
        self._replicas.discard(replica)
        replica.kill()

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self._replicas))

    async def _place(self) -> Replica:
        self._replicas.add(replica := Replica(self._placement))
        try:
            where = await asyncio.wait_for(replica.ask("where"), seconds := self._options.placement_timeout)
        except BaseException as error:
            self.discard(replica)
            if isinstance(error, TimeoutError):
                wanted = f"a replica with {self._placement}"
                raise LoadError(f"Ray found no room for {wanted} in {seconds:g} s (placement_timeout)") from None
            raise
        replica.node, replica.cores, replica.process = where
        return replica

    async def _load(self, replica: Replica, **settled: Any) -> Description:
        neighbours = sum(other.node == replica.node for other in self._replicas)
        threads = max(1, (self._options.cpus_per_replica or replica.cores // neighbours) // self._options.ranks)
        backend = settled.pop("backend", self._options.inner_backend)
        loaded: Description = await replica.ask(
            "load", self._model, backend, self._options.inner_options | settled, threads
        )
        return loaded

    async def _conform(self, replica: Replica, loaded: Description) -> None:
        settled: dict[str, Any] = {}
        while wanted := self._differences(loaded.info):
            for name in wanted.keys() & settled.keys():
                raise LoadError(f"a replica has {name} {getattr(loaded.info, name)}, and the others {wanted[name]}")
            settled |= wanted
            loaded = await self._load(replica, **settled)

    def _differences(self, info: EngineInfo) -> dict[str, Any]:
        return {name: getattr(self._info, name) for name in _SHARED if getattr(info, name) != getattr(self._info, name)}
