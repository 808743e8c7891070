"""The base of backends written with asyncio. All of an engine's work runs on one long-lived loop of its own."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from framework.contract.capabilities import Capabilities
from framework.contract.errors import EngineError, InferError, engine_error
from framework.contract.options import EngineOptions
from framework.contract.reports import EngineInfo, EngineStats
from framework.pipeline.output.generation import Generation
from framework.pipeline.prepare.preparer import ModelText
from framework.runtime.engine import InferEngine

Result = TypeVar("Result")


class Worker(Protocol):
    @property
    def running(self) -> int:
        """How many choices are being worked on, rather than waiting their turn."""

    async def generate(self, generation: Generation, index: int) -> None:
        """Writes one choice to its end. It is cancelled if the request is, and raising fails the request."""

    async def flush_cache(self) -> None: ...


class LoopThread:
    """An event loop in a daemon thread. As a context manager it closes only if the block raises, which suits a load."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._cleanups = contextlib.AsyncExitStack()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def __enter__(self) -> "LoopThread":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.close()

    def at_close(self, cleanup: Callable[[], Awaitable[object]]) -> None:
        """`cleanup` runs on the loop, once its work has been cancelled."""
        self._cleanups.push_async_callback(cleanup)

    def soon(self, callback: Callable[[], object]) -> None:
        """Runs `callback` on the loop, before it closes."""
        with self._lock:
            if self._closed:
                raise EngineError("the engine is closed")
            self._loop.call_soon_threadsafe(callback)

    def spawn(self, work: Coroutine[Any, Any, Result]) -> "asyncio.Task[Result]":
        """Only from the loop. Closing cancels the task."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def refuse_own_thread(self) -> None:
        """It would wait for itself."""
        if threading.current_thread() is self._thread:
            raise EngineError("a callback cannot wait for its own engine")

    def call(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Waits, on another thread, for `work()` to run on the loop."""
        self.refuse_own_thread()
        ended: concurrent.futures.Future[asyncio.Task[Result]] = concurrent.futures.Future()
        self.soon(lambda: self.spawn(work()).add_done_callback(ended.set_result))
        task = ended.result()
        if task.cancelled():
            raise EngineError("the engine is closed")
        return task.result()

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child has no thread, and may have inherited a held lock
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        async with self._cleanups:
            await self._closing.wait()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)


async def _after(earlier: Sequence[asyncio.Task[Any]], work: Callable[[], Awaitable[Result]]) -> Result:
    if earlier:
        await asyncio.wait(earlier)
    return await work()


class _Dispatcher:
    """Runs a task for each choice. It does not refer to the engine, so that dropping the engine closes it."""

    def __init__(self, loop: LoopThread, worker: Worker) -> None:
        self._loop = loop
        self._worker = worker
        self.added = 0  # choices; written by callers under the lock
        self.ended = 0  # written on the loop
        self._lock = threading.RLock()
        self._tasks: set[asyncio.Task[Any]] = set()  # of choices and changes
        self._change: asyncio.Task[Any] | None = None  # the latest, which all that comes after it waits for

    def add(self, generations: Sequence[Generation]) -> None:
        with self._lock:
            self.added += sum(generation.request.config.n for generation in generations)
        self._loop.soon(functools.partial(self._spawn, generations))

    async def change(self, work: Callable[[], Awaitable[Result]], drains: bool) -> Result:
        earlier = [*self._tasks] if drains else [*filter(None, [self._change])]
        self._change = task = self._track(self._loop.spawn(_after(earlier, work)))
        try:
            return await task
        finally:
            if self._change is task:  # its error would hold the engine
                self._change = None

    def _track(self, task: asyncio.Task[Result]) -> asyncio.Task[Result]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _spawn(self, generations: Sequence[Generation]) -> None:
        earlier = [*filter(None, [self._change])]
        for generation in generations:
            tasks = []
            for index in range(generation.request.config.n):
                work = functools.partial(self._worker.generate, generation, index)
                tasks.append(task := self._track(self._loop.spawn(_after(earlier, work))))
                task.add_done_callback(functools.partial(self._settle, generation, index))
            generation.watch(functools.partial(self._cancel_if_failed, generation, tasks))

    def _cancel_if_failed(self, generation: Generation, tasks: Sequence[asyncio.Task[None]]) -> None:
        if generation.error is not None:  # the tasks of a finished one are tidying up
            with contextlib.suppress(EngineError):  # closing cancels them too
                self._loop.soon(lambda: [task.cancel() for task in tasks])

    def _settle(self, generation: Generation, index: int, task: asyncio.Task[None]) -> None:
        self.ended += 1
        if task.cancelled():
            generation.fail(EngineError("the engine is closed"))
        elif (error := task.exception()) is not None:
            generation.fail(error if isinstance(error, InferError) else engine_error("the request failed", error))
        elif not generation.has_ended(index):
            generation.fail(EngineError("the backend stopped before the answer was complete"))


class AsyncEngine(InferEngine):
    """Takes over `loop`, and closes it when the engine is closed or dropped."""

    def __init__(
        self,
        loop: LoopThread,
        worker: Worker,
        info: EngineInfo,
        capabilities: Capabilities,
        text: ModelText | None,
        options: EngineOptions,
    ) -> None:
        super().__init__(info, capabilities, text, options)
        self._loop = loop
        self._worker = worker
        self._dispatcher = _Dispatcher(loop, worker)
        weakref.finalize(self, loop.close)

    def start(self, generations: Sequence[Generation]) -> None:
        self._dispatcher.add(generations)

    def stats(self) -> EngineStats:
        self.require_usable()
        running = self._worker.running
        return EngineStats(running=running, waiting=max(self._dispatcher.added - self._dispatcher.ended - running, 0))

    def flush_cache(self) -> None:
        self.require_usable()
        self._loop.call(self._worker.flush_cache)

    def between_requests(self, work: Callable[[], Awaitable[Result]], *, drains: bool = True) -> Result:
        """For backends: runs `work()` on the loop while later requests wait. With `drains`, earlier ones end first."""
        self.require_usable()
        self._loop.refuse_own_thread()
        with self._searches.paused():
            return self._loop.call(functools.partial(self._dispatcher.change, work, drains))

    def close(self) -> None:
        super().close()
        self._loop.close()
