"""The caller's side of one request. Every other way of calling an engine is a view of this."""

import asyncio
import contextlib
import functools
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

from framework.contract.base import BaseInferEngine
from framework.contract.errors import EngineError, RequestCancelledError, ResultTimeoutError
from framework.contract.metrics import Metric
from framework.contract.responses import ChatCompletionResponse, ChatCompletionStreamResponse
from framework.pipeline.output.generation import Generation
from framework.runtime.lanes import SMALL_TASK, run_in_lane

_NOTEBOOK_SECONDS = 0.2
_ENTRY_BYTES = 80  # of one logprob
_STATE_ENTRIES = 16  # a hidden state takes about as long to build as this many
_calling_back = threading.local()  # its `engine` is the id of the one whose callback this thread is running


def require_process(process: int) -> None:
    """A forked child has none of the engine's threads, and would wait for ever."""
    if os.getpid() != process:
        raise EngineError("an engine does not survive a fork; load one in this process, or start it with spawn")


def _call_back(engine: int, callback: Callable[[], object]) -> None:
    outer, _calling_back.engine = getattr(_calling_back, "engine", None), engine
    try:
        callback()
    finally:
        _calling_back.engine = outer


def _reply_size(generation: Generation) -> int:
    """About how many bytes of logprobs and hidden states it has. Building many would hold up an event loop."""
    config = generation.request.config
    per_token = config.logprobs * (1 + (config.top_logprobs or 0)) + config.return_hidden_states * _STATE_ENTRIES
    per_token += config.return_sampling_mask
    per_token += config.return_routed_experts * _STATE_ENTRIES
    written = sum(map(generation.token_count, range(config.n))) if per_token else 0
    scored = 0 if config.prompt_logprobs is None else generation.prompt_tokens * (1 + config.prompt_logprobs)
    return _ENTRY_BYTES * (written * per_token + scored)


class _Waker:
    """Wakes one event loop once for all the waiters that a step has news for."""

    def __init__(self) -> None:
        self._ready: deque[weakref.ref[asyncio.Future[None]]] = deque()  # a future would keep its closed loop alive
        self._is_called = False

    def wake(self, future: asyncio.Future[None]) -> None:
        self._ready.append(weakref.ref(future))
        if not self._is_called:
            self._is_called = True
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                future.get_loop().call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._is_called = False
        while self._ready:
            if (future := self._ready.popleft()()) is not None and not future.done():
                future.set_result(None)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = weakref.WeakKeyDictionary()


async def _wait_in_notebook(ready: asyncio.Future[None], timeout: float | None) -> None:
    """ipykernel queues an interrupt without waking its loop, so a timer has to."""
    loop = ready.get_loop()
    deadline = math.inf if timeout is None else loop.time() + timeout
    while not ready.done() and (left := deadline - loop.time()) > 0:
        await asyncio.wait([ready], timeout=min(left, _NOTEBOOK_SECONDS))


class InferHandle:
    """Await it, call `result`, or iterate it for chunks. Dropping it cancels the request."""

    def __init__(self, generation: Generation, engine: BaseInferEngine) -> None:
        self._generation = generation
        self._engine = engine  # an engine that nothing refers to closes itself
        self._process = os.getpid()
        self._response: ChatCompletionResponse | None = None

    @property
    def finished(self) -> bool:
        """Whether the request has ended: with a response, an error or a cancel."""
        return self._generation.done

    def cancel(self) -> bool:
        """Stops the work. Returns False if the request had already ended."""
        return not self.finished and self._generation.fail(RequestCancelledError("the request was cancelled"))

    def when_finished(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once the request has ended, perhaps on the engine's thread. What it raises is logged."""
        if not self.finished:
            require_process(self._process)
            callback = functools.partial(_call_back, id(self._engine), callback)
        self._generation.watch(callback)

    def refuse_deadlock(self) -> None:
        """Raises EngineError if this thread may be the one that has to finish the request."""
        is_callback = getattr(_calling_back, "engine", None) == id(self._engine)
        if (is_callback or self._generation.thread is threading.current_thread()) and not self.finished:
            raise EngineError("a callback or logits processor cannot wait for its own engine")

    def result(self, timeout: float | None = None) -> ChatCompletionResponse:
        """After `timeout` seconds raises ResultTimeoutError, and the request goes on."""
        self._wait(timeout)
        return self._finished_response(timeout)

    async def aresult(self, timeout: float | None = None) -> ChatCompletionResponse:
        await self._await(timeout)
        if self._response is None and (size := _reply_size(self._generation)) >= SMALL_TASK:
            return await run_in_lane(functools.partial(self._finished_response, timeout), size)
        return self._finished_response(timeout)

    def __await__(self) -> Generator[Any, None, ChatCompletionResponse]:
        return self.aresult().__await__()

    def __iter__(self) -> "ChunkStream":
        return ChunkStream(self)

    def __aiter__(self) -> "ChunkStream":
        return ChunkStream(self)

    def __del__(self) -> None:
        self.cancel()

    def _finished_response(self, timeout: float | None) -> ChatCompletionResponse:
        if not self.finished:
            raise ResultTimeoutError(f"the request did not finish within {timeout} s")
        if self._response is None:
            self._response = self._generation.response()
        return self._response

    def _wait(self, timeout: float | None = None, for_chunk: int | None = None) -> None:
        self.refuse_deadlock()
        ready = threading.Event()
        with self._watching(ready.set, for_chunk):
            ready.wait(None if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    async def _await(self, timeout: float | None = None, for_chunk: int | None = None) -> None:
        self.refuse_deadlock()
        loop = asyncio.get_running_loop()
        ready, waker = loop.create_future(), _wakers.get(loop) or _wakers.setdefault(loop, _Waker())
        with self._watching(functools.partial(waker.wake, ready), for_chunk):
            if "ipykernel" in sys.modules:
                await _wait_in_notebook(ready, timeout)
            else:
                await (ready if timeout is None else asyncio.wait([ready], timeout=timeout))

    @contextlib.contextmanager
    def _watching(self, callback: Any, for_chunk: int | None) -> Iterator[None]:
        if not self.finished:
            require_process(self._process)
        try:
            self._generation.watch(callback, for_chunk=for_chunk)
            yield
        except BaseException:  # Ctrl-C, or the waiting task was cancelled
            self.cancel()
            raise
        finally:
            self._generation.unwatch(callback)


class ChunkStream:
    """A request's chunks from the first on, for `for` or `async for`. Closing or dropping it cancels the request."""

    def __init__(self, handle: InferHandle, metrics: Sequence[Metric] = ()) -> None:
        self._handle = handle
        self._metrics = metrics
        self._next = 0
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    @property
    def ready(self) -> bool:
        """Whether `next` has a chunk without waiting."""
        return not self._closed and self._handle._generation.has_chunk(self._next)

    def __next__(self) -> ChatCompletionStreamResponse:
        while self._must_wait():
            self._handle._wait(for_chunk=self._next)
        return self._take(StopIteration)

    async def __anext__(self) -> ChatCompletionStreamResponse:
        while self._must_wait():
            await self._handle._await(for_chunk=self._next)
        generation = self._handle._generation
        if generation.request.config.prompt_logprobs is not None and generation.done and self.ready:
            is_last = not generation.has_chunk(self._next + 1)  # which has the prompt's logprobs
            if is_last and (size := _reply_size(generation)) >= SMALL_TASK:
                return await run_in_lane(functools.partial(self._take, StopAsyncIteration), size)
        return self._take(StopAsyncIteration)

    def close(self) -> None:
        self._closed = True
        if not self._handle.finished:
            self._handle._generation.fail(RequestCancelledError("the request's stream was closed or left early"))

    async def aclose(self) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _must_wait(self) -> bool:
        """Asked again after each wake-up, which may be a late one for the chunk before."""
        return not (self._closed or self._handle.finished or self.ready)

    def _take(self, end: type[Exception]) -> ChatCompletionStreamResponse:
        generation = self._handle._generation
        if self._closed:
            raise end
        if not generation.has_chunk(self._next):
            self._closed = True
            raise generation.error or end
        chunk = generation.chunk(self._next)
        self._next += 1
        if chunk.usage is not None:
            for metric in self._metrics:
                metric.update(self._handle.result())
        return chunk
