"""Whether the engine is dead or stuck, as against merely busy.

An engine that counts its steps is stuck when it has work and the count stands still. One that does not is judged by its
replies, and is sent a one-token probe when those stop, or after a request has failed.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from framework import EngineStats, InferEngine, InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from framework.backend import one_line

logger = logging.getLogger("framework.server")

_PATIENCE_SECONDS = 0.4  # for the engine, twice over; Kubernetes gives a check one second


class Health:
    """Used only from the server's loop."""

    def __init__(self, engine: InferEngine, stall_seconds: float, *, may_rest: bool = False) -> None:
        self.replies = 0  # whoever hears from the engine adds to it
        self._engine = engine
        self._may_rest = may_rest  # asking a remote engine costs requests
        self._stall_seconds = stall_seconds
        self._awaited = 0
        self._progress: tuple[int | None, int] = (None, 0)
        self._still_since: float | None = None
        self._counts_steps = False
        self._in_doubt = False
        self._rests = False  # paused or asleep, which is no reason to restart it
        self._failure: str | None = None  # of the last probe
        self._logged: str | None = None
        # `stats` may wait for a lock that a stuck engine holds, so it gets a thread that nothing else needs.
        self._thread = ThreadPoolExecutor(1, "framework-server-stats")
        self._reading: asyncio.Future[EngineStats | Exception | None] | None = None
        self._probe: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def awaiting_engine(self) -> Iterator[None]:
        self._awaited += 1
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            self._awaited -= 1

    def doubt(self) -> None:
        """The next check probes the engine."""
        self._in_doubt = True

    async def stats(self) -> EngineStats | Exception | None:
        """None from an engine that keeps none, and a TimeoutError from one that does not answer."""
        loop = asyncio.get_running_loop()
        if self._reading is None or self._reading.done() or self._reading.get_loop() is not loop:
            self._reading = loop.run_in_executor(self._thread, self._read_stats)
        reading = self._reading
        await asyncio.wait([reading], timeout=_PATIENCE_SECONDS)
        return reading.result() if reading.done() else TimeoutError()

    async def can_generate(self) -> bool:
        """Probes the engine now, and waits for the probe's turn."""
        await asyncio.wait([probe := self._start_probe()], timeout=self._stall_seconds)
        return probe.done() and self._failure is None

    async def problem(self) -> str | None:
        """None, "dead" or "stuck". The cause goes only to the log, since /health needs no key."""
        if self._in_doubt:
            await asyncio.wait([self._start_probe()], timeout=_PATIENCE_SECONDS)
        return await self._look()

    async def _look(self) -> str | None:
        stats = await self.stats()
        if self._rests and isinstance(stats, EngineStats):
            self._failure = self._still_since = None
            return None
        failure = self._failure
        if isinstance(stats, Exception) and not isinstance(stats, TimeoutError):
            failure = one_line(stats)
        if failure is not None:
            return self._report("dead", failure)
        still = self._seconds_still(stats)
        if not self._counts_steps and still >= self._stall_seconds / 2:
            self._start_probe()
        if still >= self._stall_seconds:
            return self._report("stuck", f"it has work, and has made no progress for {self._stall_seconds:g} s")
        self._logged = None
        return None

    def _seconds_still(self, stats: EngineStats | Exception | None) -> float:
        has_work = self._awaited > 0 or self._is_probing or isinstance(stats, TimeoutError)
        progress = (self._progress[0], self.replies)
        if isinstance(stats, EngineStats) and stats.steps is not None:
            # The engine's own word counts: a request may be waiting for its client, or have left its work behind.
            self._counts_steps, has_work, progress = True, stats.running + stats.waiting > 0, (stats.steps, 0)
        now = time.monotonic()
        if not has_work:
            self._still_since = None
        elif progress != self._progress or self._still_since is None:
            self._still_since = now
        self._progress = progress
        return 0 if self._still_since is None else now - self._still_since

    def _report(self, problem: str, cause: str) -> str:
        if problem != self._logged:
            self._logged = problem
            logger.error("the engine is %s: %s", problem, cause)
        return problem

    def _read_stats(self) -> EngineStats | Exception | None:
        try:
            self._rests = self._may_rest and (self._engine.is_paused or self._engine.is_sleeping)
            return self._engine.stats()
        except UnsupportedError:
            return None
        except Exception as error:
            return error

    async def _watch(self) -> None:
        """So that a stall is timed from when it began, however rarely /health is asked."""
        while self._awaited:
            await asyncio.sleep(min(self._stall_seconds / 8, 5))
            await self._look()

    @property
    def _is_probing(self) -> bool:
        return self._probe is not None and not self._probe.done()

    def _start_probe(self) -> asyncio.Task[None]:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_for_a_token())
        return self._probe

    async def _ask_for_a_token(self) -> None:
        text = self._engine.model_text
        request = InferRequest(prompt="Hi") if text else InferRequest([{"role": "user", "content": "Hi"}])
        try:
            with contextlib.suppress(InvalidRequestError, UnsupportedError):  # a refusal is a sign of life too
                if (task := self._engine.info.task) in (None, "generate"):
                    await self._engine.infer_async(request, RequestConfig(max_tokens=1))
                else:
                    await self._engine.pool_async("embed" if task == "embed" else "classify", ["Hi"])
        except Exception as error:
            self._failure, self._in_doubt = one_line(error), True
        else:
            self._failure, self._in_doubt = None, False
            self.replies += 1
