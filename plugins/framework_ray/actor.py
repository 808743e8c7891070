"""The Ray actor: one engine, in a process of its own.

A call through Ray costs far more than a token, so calls carry whatever has gathered for all requests. An InferError is
returned, not raised: an exception from a call means that the replica is lost.
"""

import asyncio
import contextlib
import logging
import logging.handlers
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import ray

from framework import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
    EngineError,
    EngineStats,
    InferError,
    LoadError,
    UnsupportedError,
    load_engine,
)
from framework.backend import PoolingConfig, PoolingInput, as_engine, available_cores, one_line
from framework_ray.capabilities import CAPABILITIES
from framework_ray.wire import Description, Order, pack, pack_text, unpack

HEARTBEAT_SECONDS = 5


class ReplicaActor:
    def __init__(self) -> None:
        self._engine: Any = None
        self._has_handles = False
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._news: list[tuple[int, Any]] = []  # a chunk, or packed: the response or the error
        self._has_news = asyncio.Event()
        self._end: InferError | None = None

    async def where(self) -> tuple[str, int, int]:
        """The node, its cores, and this process."""
        return ray.get_runtime_context().get_node_id(), available_cores(), os.getpid()

    async def load(self, model: Any, backend: str, options: dict[str, Any], threads: int) -> Description | InferError:
        await self.close()
        os.environ["OMP_NUM_THREADS"] = str(options.get("threads") or threads)  # before torch is imported
        own = dict(options.pop("backend_options", None) or {})
        if "threads" not in options:
            own["native"] = {"threads": threads, **own.get("native", {})}
        log, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("framework")
        logger.setLevel(logging.INFO)
        logger.addHandler(log)
        try:
            loaded = await asyncio.to_thread(load_engine, model, backend, backend_options=own, **options)
            engine = self._engine = as_engine(loaded)
        except Exception as error:
            return error if isinstance(error, InferError) else LoadError(f"cannot load a replica: {one_line(error)}")
        finally:
            logger.removeHandler(log)
        # The engine in front works the defaults out again, and logs them itself.
        logged = [(each.levelno, each.getMessage()) for each in log.buffer if each.name != "framework.defaults"]
        self._has_handles = engine is loaded
        # A bare engine that promises nothing is sent everything, and refuses for itself.
        capabilities = engine.capabilities if self._has_handles or engine.capabilities.exact else CAPABILITIES
        return Description(
            engine.info, capabilities, engine.steered, dict(engine.adapters), engine.weight_version, logged
        )

    async def model_text(self) -> bytes:
        return pack_text(self._engine.model_text)

    async def take(self, orders: Sequence[tuple[int, bytes | None]]) -> None:
        """An order of None cancels the one with that number."""
        for number, order in orders:
            if order is not None:
                self._tasks[number] = asyncio.create_task(self._answer(number, order))
            elif task := self._tasks.pop(number, None):
                task.cancel()

    async def news(self) -> list[tuple[int, Any]] | InferError:
        """Waits for some. An error means that the engine has died."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), HEARTBEAT_SECONDS)
        if self._end is not None and not self._news:
            return self._end
        if self._end is None:
            self._has_news.clear()
        news, self._news = self._news, []
        return news

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self._engine is None:
            return EngineStats() if method == "stats" else EngineError("the replica has no engine")
        try:
            return await asyncio.to_thread(getattr(self._engine, method), *arguments, **options)
        except InferError as error:
            return EngineStats() if method == "stats" and isinstance(error, UnsupportedError) else error

    async def change(self, method: str, options: Mapping[str, Any], *arguments: Any) -> Any:
        """Returns the adapters that the engine then has."""
        with _with_folders(arguments) as given:
            result = await self.call(method, *given, **options)
        return result if isinstance(result, InferError) else dict(self._engine.adapters)

    async def close(self) -> None:
        if (engine := self._engine) is not None:
            self._engine = None
            await asyncio.to_thread(engine.close)

    async def _answer(self, number: int, packed: bytes) -> None:
        try:
            response = await self._respond(number, unpack(packed))
            response.config = None  # the caller's own is put back, with its own processors
            self._tell(number, pack(response))
        except Exception as error:
            if isinstance(error, EngineError) and isinstance(end := await self.call("stats"), EngineError):
                self._end = end  # no fault of the request's, so it is done again elsewhere
                self._has_news.set()
            else:
                known = isinstance(error, InferError)
                self._tell(number, pack(error if known else EngineError(f"the request failed: {one_line(error)}")))
        finally:
            self._tasks.pop(number, None)

    async def _respond(self, number: int, order: Order) -> ChatCompletionResponse:
        if order.pooling:
            return await self._pooled(*order.pooling)
        if order.continuations:
            return await self._scores(order)
        if not (order.live and self._has_handles):
            response: ChatCompletionResponse = await self._engine.infer_async(order.request, order.config)
            for chunk in _as_chunks(response) if order.live else ():
                self._tell(number, chunk)
            return response
        handle = await asyncio.to_thread(self._engine.submit, order.request, order.config)
        chunks = aiter(handle)  # held, since dropping it would cancel
        try:
            async for chunk in chunks:
                self._tell(number, chunk)
            return cast("ChatCompletionResponse", await handle)
        finally:
            handle.cancel()

    async def _pooled(self, given: PoolingInput, config: PoolingConfig) -> ChatCompletionResponse:
        """As the response that `pool` reads."""
        (result,) = await self._engine.run_pooling_async([given], config, return_exceptions=True)
        if isinstance(result, InferError):
            raise result
        usage = {"prompt_tokens": result.prompt_tokens, "completion_tokens": 0, "total_tokens": result.prompt_tokens}
        details = {"prompt_tokens_details": {"cached_tokens": result.cached_tokens}}
        fields = {"model": "", "choices": [], "usage": usage | details, "pooled": result.values}
        return ChatCompletionResponse.model_validate(fields)

    async def _scores(self, order: Order) -> ChatCompletionResponse:
        """As the response that `score` reads: a choice for each continuation."""
        pairs = [(order.request, continuation) for continuation in order.continuations]
        settings = {"temperature": order.config.temperature, "top_logprobs": order.config.top_logprobs}
        scores = await self._engine.score_async(pairs, **settings, return_exceptions=True)
        for error in (score for score in scores if isinstance(score, InferError)):
            raise error
        choices = [{"message": {"content": ""}, "logprobs": {"content": score.tokens}} for score in scores]
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        fields = {"model": "", "choices": choices, "usage": usage, "weight_version": scores[0].weight_version}
        return ChatCompletionResponse.model_validate(fields)

    def _tell(self, number: int, news: object) -> None:
        self._news.append((number, news))
        self._has_news.set()


class Folder(dict[str, bytes]):
    """A folder's files, sent along, since a replica may be on another machine or start after they have changed."""


@contextlib.contextmanager
def _with_folders(arguments: Sequence[Any]) -> Iterator[list[Any]]:
    def written(files: Mapping[str, bytes]) -> str:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return folder

    with contextlib.ExitStack() as stack:
        yield [written(each) if isinstance(each, Folder) else each for each in arguments]


def _as_chunks(response: ChatCompletionResponse) -> Iterator[ChatCompletionStreamResponse]:
    """An engine with no handles gives a stream or a response, and a live request needs both."""
    for choice in response.choices:
        fields = {**choice.model_dump(exclude={"message"}), "delta": choice.message.model_dump()}
        yield ChatCompletionStreamResponse.model_validate({"model": response.model, "choices": [fields]})
