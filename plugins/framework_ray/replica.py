"""The engine's end of one actor. Everything here runs on the engine's loop."""

import asyncio
import contextlib
from typing import Any

import ray

from framework import EngineError, EngineStats, InferError
from framework.backend import one_line
from framework_ray.actor import ReplicaActor
from framework_ray.placement import Placement
from framework_ray.relay import Relayed
from framework_ray.routing import Prefixes

_LOOK_SECONDS = 1.0
_CLOSE_SECONDS = 5.0


class ReplicaLostError(EngineError):
    """Its process, its node or its engine has died."""


def require_ray() -> None:
    """Called on a Ray that was shut down, most of Ray's functions would start a new one."""
    if not ray.is_initialized():
        raise ReplicaLostError("Ray was shut down")


class Replica:
    def __init__(self, placement: Placement) -> None:
        require_ray()
        needs = {"num_cpus": placement.cpus, "num_gpus": placement.gpus, "scheduling_strategy": "SPREAD"}
        self._actor = ray.remote(ReplicaActor).options(**needs).remote()
        self._orders: list[tuple[int, bytes | None]] = []
        self._has_orders = asyncio.Event()
        self.node = ""
        self.cores = self.process = 0
        self.work: dict[int, Relayed] = {}
        self.prefixes = Prefixes()
        self.stats = EngineStats()  # as last heard

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Raises the error that the actor returns, or ReplicaLostError."""
        require_ray()
        answer = None
        try:
            answer = asyncio.ensure_future(getattr(self._actor, method).remote(*arguments))
            while not (await asyncio.wait([answer], timeout=_LOOK_SECONDS))[0]:
                require_ray()  # a shutdown leaves its calls unanswered
            result = answer.result()
        except Exception as error:
            raise ReplicaLostError(one_line(getattr(error, "cause", None) or error)) from None
        finally:
            if answer is not None:
                answer.cancel()
        if isinstance(result, InferError):
            raise result
        return result

    def give(self, number: int, relayed: Relayed) -> None:
        self.work[number] = relayed
        self.prefixes.add(relayed.prefix_keys)
        self._send(number, relayed.order)

    def cancel(self, number: int) -> None:
        if self.work.pop(number, None) is not None:
            self._send(number, None)

    async def send_orders(self) -> None:
        """One call at a time, so that a cancel never overtakes its request."""
        while await self._has_orders.wait():
            self._has_orders.clear()
            orders, self._orders = self._orders, []
            await self.ask("take", orders)

    async def close(self) -> None:
        """The engine closes first where it can, since it may have processes of its own."""
        try:
            with contextlib.suppress(InferError, TimeoutError):
                await asyncio.wait_for(self.ask("close"), _CLOSE_SECONDS if self.process else 0)
        finally:
            self.kill()

    def kill(self) -> None:
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # it may belong to a Ray that has since been replaced
                ray.kill(self._actor)

    def _send(self, number: int, order: bytes | None) -> None:
        self._orders.append((number, order))
        self._has_orders.set()
