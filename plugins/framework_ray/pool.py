"""The replicas at work: one queue, the redoing of a dead replica's requests, and changes made to all of them.

Everything here runs on the engine's loop, and nothing refers to the engine, so that dropping it closes it.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from framework import EngineError, EngineStats, InferError, InvalidRequestError, RequestCancelledError
from framework.backend import LoopThread, one_line
from framework_ray.changes import Change, History
from framework_ray.relay import Relayed
from framework_ray.replica import Replica, ReplicaLostError
from framework_ray.routing import Prefixes
from framework_ray.starter import Starter
from framework_ray.wire import unpack

logger = logging.getLogger("framework.ray")

MAX_REPLICAS_LOST = 4  # by one request, which may be what kills them
MAX_FAILED_STARTS = 3  # a node that has just died is still given new actors

_LONGEST_PAUSE = 60.0
_STATS_SECONDS = 2.0


class Pool:
    def __init__(self, loop: LoopThread, starter: Starter, requests_per_replica: int) -> None:
        self._loop, self._starter, self._capacity = loop, starter, requests_per_replica
        self.history = History()
        self.adapters: Mapping[str, Any] = {}
        self.end: EngineError | None = None  # why no more requests are taken
        self._ready: list[Replica] = []
        self._failed_starts: list[int] = []  # in a row, for each place
        self._queue: collections.deque[Relayed | Change] = collections.deque()
        self._live: set[Relayed] = set()
        self._numbers = itertools.count()
        self._stirred = asyncio.Event()
        self._changing = asyncio.Lock()
        self._is_applying = False  # then the replicas may differ
        self._lags: weakref.WeakKeyDictionary[Replica, int] = weakref.WeakKeyDictionary()  # updates that it skipped

    async def open(self, replicas: Sequence[Replica], adapters: Mapping[str, Any]) -> None:
        self.adapters = adapters
        self._ready, self._failed_starts = list(replicas), [0] * len(replicas)
        for place, replica in enumerate(replicas):
            self._loop.spawn(self._keep(place, replica))

    async def close(self) -> None:
        self._shut(EngineError("the engine is closed"))
        await self._starter.close()

    def add(self, requests: Sequence[Relayed]) -> None:
        for relayed in requests:
            if self.end is not None:
                relayed.fail(EngineError(str(self.end)))
            else:
                self._queue.append(relayed)
                self._live.add(relayed)
                relayed.watch(functools.partial(self._soon_forget, relayed))
        self._dispatch()

    @property
    def is_paused(self) -> bool:
        return self.history.latest("pause", "resume") == "pause"

    async def change(self, change: Change) -> None:
        """Waits its turn. If it drains, requests made before it finish first, even if redone. Later ones wait."""
        self._queue.append(change)
        try:
            while True:
                self._dispatch(stir=False)
                if self.end is not None:
                    raise EngineError(str(self.end))
                if self._ready and self._has_turn(change):
                    async with self._changing:
                        self._is_applying = True
                        try:
                            if await self._apply(change):
                                return
                        finally:
                            self._is_applying = False
                else:
                    await self._stirred.wait()
        finally:
            self._queue = collections.deque(each for each in self._queue if each is not change)
            self._dispatch()

    def _has_turn(self, change: Change) -> bool:
        if next(each for each in self._queue if isinstance(each, Change)) is not change:
            return False
        is_busy = any(each.work for each in self._ready)
        if change.drains and self.is_paused and is_busy:
            raise InvalidRequestError("the engine is paused with requests unfinished; call resume() first")
        return not change.drains or self.is_paused or (self._queue[0] is change and not is_busy)

    async def abort(self) -> None:
        for relayed in list(self._live):
            relayed.fail(RequestCancelledError("the request was aborted by a pause"))
            self._forget(relayed)

    async def flush_cache(self) -> None:
        for replica in list(self._ready):
            with contextlib.suppress(ReplicaLostError):  # its successor starts with no cache
                await replica.ask("call", "flush_cache")
            replica.prefixes = Prefixes()

    async def fingerprint(self) -> dict[str, Any]:
        for replica in list(self._ready):
            with contextlib.suppress(ReplicaLostError):
                return dict(await replica.ask("call", "fingerprint"))
        raise EngineError("no replica is running")

    async def stats(self) -> EngineStats:
        async def refresh(replica: Replica) -> None:
            with contextlib.suppress(InferError, TimeoutError):
                replica.stats = await asyncio.wait_for(replica.ask("call", "stats"), _STATS_SECONDS)

        await asyncio.gather(*map(refresh, self._ready))
        total: dict[str, Any] = collections.defaultdict(int)
        for name, value in (field for replica in self._ready for field in replica.stats if type(field[1]) is int):
            total[name] += value
        total["waiting"] = max(total["waiting"], len(self._live) - total["running"])
        total["replicas"] = [
            {"node": each.node, "pid": each.process, "requests": len(each.work)} for each in self._ready
        ]
        return EngineStats(**total)

    def _dispatch(self, stir: bool = True) -> None:
        while (
            self._queue and not (self.is_paused or self._is_applying) and isinstance(relayed := self._queue[0], Relayed)
        ):
            if not relayed.done:
                if not (free := [replica for replica in self._ready if len(replica.work) < self._capacity]):
                    break
                costs = [replica.prefixes.cost(relayed.prefix_keys, len(replica.work)) for replica in free]
                free[costs.index(min(costs))].give(next(self._numbers), relayed)
            self._queue.popleft()
        if stir:
            self._stirred.set()
            self._stirred = asyncio.Event()

    def _soon_forget(self, relayed: Relayed) -> None:
        with contextlib.suppress(EngineError):  # the engine is closed
            self._loop.soon(functools.partial(self._forget, relayed))

    def _forget(self, relayed: Relayed) -> None:
        self._live.discard(relayed)
        if relayed.error is not None:
            for replica in self._ready:
                for number in [number for number, each in replica.work.items() if each is relayed]:
                    replica.cancel(number)
            self._dispatch()

    async def _keep(self, place: int, replica: Replica) -> None:
        """Keeps one place filled for as long as the engine lives."""
        while True:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(replica.send_orders())
                    group.create_task(self._read_news(replica))
            except ExceptionGroup as failures:
                self._lose(replica, one_line(failures.exceptions[0]))
            if (successor := await self._restart(place)) is None:
                return
            replica = successor

    async def _read_news(self, replica: Replica) -> None:
        while True:
            for number, news in await replica.ask("news"):
                if (relayed := replica.work.get(number)) is None:
                    continue
                if isinstance(news, bytes):
                    del replica.work[number]
                    self._finish(relayed, news, self._lags.get(replica, 0))
                else:
                    relayed.take_chunk(news, self._lags.get(replica, 0))
            self._dispatch()

    def _finish(self, relayed: Relayed, packed: bytes, lag: int) -> None:
        try:
            outcome = unpack(packed)
        except Exception as error:
            outcome = EngineError(f"the response cannot be read here: {one_line(error)}")
        if isinstance(outcome, InferError):
            relayed.fail(outcome)
        else:
            relayed.take_response(outcome, lag)

    def _lose(self, replica: Replica, cause: str) -> None:
        if replica not in self._ready:
            return
        logger.warning("a replica died, and its %d requests are done again (%s)", len(replica.work), cause)
        self._ready.remove(replica)
        self._starter.discard(replica)
        for relayed in reversed(replica.work.values()):
            relayed.start_again()
            if relayed.replicas_lost < MAX_REPLICAS_LOST:
                self._queue.appendleft(relayed)
            else:
                relayed.fail(EngineError(f"{MAX_REPLICAS_LOST} replicas died while they had this request ({cause})"))
        replica.work = {}
        self._dispatch()

    async def _restart(self, place: int) -> Replica | None:
        while self.end is None:
            try:
                replica = await self._catch_up(await self._starter.start_one())
            except Exception as error:
                self._failed_starts[place] += 1
                if min(self._failed_starts) >= MAX_FAILED_STARTS or not ray.is_initialized():
                    self._shut(EngineError(f"every replica has died, and none can be started: {one_line(error)}"))
                else:
                    logger.warning("cannot start a replica (%s); trying again", one_line(error))
                    await asyncio.sleep(min(2.0 ** min(self._failed_starts[place] - 2, 10), _LONGEST_PAUSE))
            else:
                self._failed_starts[place] = 0
                return replica
        return None

    async def _catch_up(self, replica: Replica) -> Replica:
        async with self._changing:
            try:
                for change in self.history.changes:
                    # An adapter that it never loaded need not be unloaded.
                    with contextlib.suppress(*[InvalidRequestError] if change.method == "unload_adapter" else []):
                        await replica.ask("change", change.method, change.options, *change.arguments)
            except BaseException:
                self._starter.discard(replica)
                raise
            self._lags[replica] = self.history.updates - sum(
                each.method == "update_weights" for each in self.history.changes
            )
            self._ready.append(replica)
        self._dispatch()
        return replica

    async def _apply(self, change: Change) -> bool:
        """All or nothing: if the first replica refuses, none has changed, and any other that fails is replaced."""

        async def apply_to(replica: Replica, fatal: type[InferError]) -> bool:
            try:
                self.adapters = await replica.ask("change", change.method, change.options, *change.arguments)
            except fatal as error:
                self._lose(replica, one_line(error))
                return False
            return True

        if not (self._ready and await apply_to(first := self._ready[0], ReplicaLostError)):
            return False
        self.history.add(change)
        await asyncio.gather(*(apply_to(replica, InferError) for replica in self._ready if replica is not first))
        return True

    def _shut(self, end: EngineError) -> None:
        self.end = self.end or end
        for relayed in list(self._live):
            relayed.fail(EngineError(str(self.end)))
        self._dispatch()
