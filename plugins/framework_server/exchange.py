"""One request with a body, from its first byte to its reply's last. However it ends, its work ends with it."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from framework import ChatCompletionResponse, InferError, InvalidRequestError, UnsupportedError
from framework.backend import SMALL_TASK, run_in_lane
from framework.bodies import Fields, InputPolicy
from framework_server.apis.pooling import PoolingHandler
from framework_server.failures import ErrorFormat, HttpError, as_http_error, error_format_for, error_response
from framework_server.handler import Handler, RequestContext
from framework_server.images import ImageReader
from framework_server.receiving import parse_body, read_body
from framework_server.reply_size import chunks_per_write, limit_reply, reply_bytes
from framework_server.sending import ReplyWriter
from framework_server.service import Service
from framework_server.traffic import Ticket
from framework_server.wire import DONE, event_bytes, json_bytes

_CLIENT_LEFT = 499
_STALLED_SECONDS = 30
_GOODBYE_SECONDS = 2  # for an error to reach a client that may have stopped reading
_LARGEST_SCANNED = 1 << 20  # a body above it is in the last lane anyway


class Api(NamedTuple):
    read: Callable[[Fields, RequestContext], Any]  # gives a handler, or the reply's body where no model runs
    error_format: ErrorFormat | None = None  # where it is not the route's


ApiChoice: TypeAlias = Callable[[Fields], Api]


class BodyRoute:
    """An ASGI endpoint, since a Response cannot notice that its client has left before it has begun."""

    def __init__(self, service: Service, path: str, api_for: ApiChoice) -> None:
        self.service = service
        self.path = path
        self.api_for = api_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, scope, receive, send).run()


class _Exchange:
    def __init__(self, route: BodyRoute, scope: Scope, receive: Receive, send: Send) -> None:
        self._route = route
        self._service = route.service
        self._scope, self._receive, self._send = scope, receive, send
        self._error_format = error_format_for(route.path)
        self._began = time.perf_counter()
        self._ticket = Ticket(route.service.traffic)
        self._writer = ReplyWriter(send)
        self._writing = asyncio.Lock()  # its calls share the handler and the writer
        self._is_over = threading.Event()  # for work on other threads
        self._handler: Handler | None = None
        self._request_size = 0

    async def run(self) -> None:
        status, metrics = 200, self._service.metrics
        try:
            async with self._service.traffic.admit(self._ticket):
                await self._answer()
            if self._handler is not None:
                metrics.request_seconds.observe(time.perf_counter() - self._began)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            self._is_over.set()
            error = as_http_error(cause)
            status = self._error_format(error)[0]
            if error.status == 500:
                self._service.health.doubt()
            with contextlib.suppress(TimeoutError, OSError):
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await self._send_error(error)
        metrics.requests.labels(self._route.path, status).inc()

    async def _answer(self) -> None:
        service, ticket = self._service, self._ticket
        with ticket.client_wait:
            body = await read_body(Request(self._scope, self._receive), ticket, service.options.max_body_bytes)
        watcher, abortable = asyncio.create_task(self._end_when_client_leaves()), set()
        try:
            outcome = await self._read(body)
            del body
            if isinstance(outcome, PoolingHandler):
                return await self._reply_pooled(outcome)
            if not isinstance(outcome, Handler):
                return await self._writer.send_json(outcome, ticket)
            self._handler = outcome
            ticket.hold_choices(sum(call.choices for call in outcome.calls))
            abortable = {call for call in outcome.calls if call.rid is not None}
            service.abortable |= abortable
            await (self._stream(outcome) if outcome.calls[0].config.stream else self._reply_whole(outcome))
        finally:
            watcher.cancel()
            service.abortable -= abortable

    async def _end_when_client_leaves(self) -> None:
        """Or stops reading, which is as good as gone."""
        while (left := _STALLED_SECONDS - self._ticket.client_wait.current()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    if (await self._receive())["type"] == "http.disconnect":
                        return self._ticket.end(HttpError(_CLIENT_LEFT, "the client left"))
        self._ticket.end(HttpError(408, f"the client read no more of the reply for {_STALLED_SECONDS} s"))

    async def _read(self, body: bytearray) -> Handler | PoolingHandler | list[bytes]:
        """A body that names image URLs is read twice, so that no lane waits for the downloads in between."""
        images = ImageReader(self._service.options, self._is_over)
        may_refer = self._route.path.startswith("/v1/responses") and len(body) <= _LARGEST_SCANNED
        stored = self._service.store.size_named_in(body) if may_refer else 0
        while True:
            self._request_size = len(body) + stored + images.downloaded_bytes
            outcome = await run_in_lane(functools.partial(self._read_once, body, images), self._request_size)
            if outcome is not None:
                return outcome
            while images.missing:
                self._ticket.hold_bytes(await run_in_threadpool(images.download_next))

    def _read_once(self, body: bytearray, images: ImageReader) -> Handler | PoolingHandler | list[bytes] | None:
        service, fields = self._service, parse_body(body)
        api = self._route.api_for(fields)
        self._error_format = api.error_format or self._error_format
        images.start_over()
        policy = InputPolicy(images.read, service.model.max_messages)
        try:
            outcome = api.read(fields, RequestContext(service.model, policy, service.store))
            if isinstance(outcome, Handler):
                limit_reply(outcome.calls, service.model)
        except InferError:
            if not images.missing:  # or else a placeholder may be the cause
                raise
        if images.missing:
            return None
        return outcome if isinstance(outcome, Handler | PoolingHandler) else list(json_bytes(outcome, 8 * len(body)))

    async def _format(self, produce: Callable[[], Iterable[bytes]], size: int) -> list[bytes]:
        """Anything but a small reply is formatted off the event loop, until the client leaves."""
        if size < SMALL_TASK:
            return list(produce())

        def until_over() -> Iterator[bytes]:
            for data in produce():
                if self._is_over.is_set():
                    return
                yield data

        return await run_in_lane(lambda: list(until_over()), size)

    async def _reply_whole(self, handler: Handler) -> None:
        service, size = self._service, self._request_size
        responses: list[ChatCompletionResponse | None] = [None] * len(handler.calls)

        async def ask(number: int) -> None:
            nonlocal size
            call = handler.calls[number]
            responses[number] = response = await service.engine.infer_async(call.request, call.config)
            service.health.replies += 1
            service.metrics.count(response.usage)
            size += reply_bytes(call, service.model, response.usage)
            if call.config.logprobs and any(
                each.message.content and each.logprobs is None for each in response.choices
            ):
                raise _no_logprobs()

        await self._for_each_call(handler, ask)
        data = await self._format(lambda: json_bytes(handler.response_body(responses), size), size)
        responses.clear()
        await self._writer.send_json(data, self._ticket)

    async def _reply_pooled(self, handler: PoolingHandler) -> None:
        service, size = self._service, handler.reply_bytes
        self._ticket.hold_choices(len(handler.inputs))
        with service.health.awaiting_engine():
            results = await service.engine.pool_async(handler.task, handler.inputs, **handler.options)
        service.health.replies += 1
        service.metrics.count_pooled(results)
        data = await self._format(lambda: json_bytes(handler.response_body(results), size), size)
        await self._writer.send_json(data, self._ticket)
        service.metrics.request_seconds.observe(time.perf_counter() - self._began)

    async def _stream(self, handler: Handler) -> None:
        """Every call is checked before any chunk is sent, and the status waits for the first, so it covers both."""
        streams: dict[int, Any] = {}
        sizes: dict[int, int] = {}  # of the calls that have finished

        async def start(number: int) -> None:
            call = handler.calls[number]
            streams[number] = chunks = aiter(await self._service.engine.infer_async(call.request, call.config))
            if hasattr(chunks, "aclose"):
                closing.push_async_callback(chunks.aclose)

        async def relay(number: int) -> None:
            if number in streams:
                sizes[number] = await self._relay(handler, number, streams[number])

        async def after_relay(number: int) -> None:
            if number not in sizes:
                await getattr(streams.get(number), "aclose", _nothing)()
                await self._write(handler, lambda: handler.abort_events(number), SMALL_TASK)

        async with contextlib.AsyncExitStack() as closing:
            await self._for_each_call(handler, start)
            await self._for_each_call(handler, relay, after_relay)
        size = self._request_size + sum(sizes.values()) if handler.names_events else 0
        await self._write(handler, handler.last_events, size, last=True)

    async def _relay(self, handler: Handler, number: int, chunks: Any) -> int:
        """Returns the size that the call's whole reply has."""
        service, call = self._service, handler.calls[number]
        most, written, usage = chunks_per_write(call, service.model), 0, None
        async for first in chunks:
            batch = [first]
            while getattr(chunks, "ready", False) and len(batch) < most:
                batch.append(await anext(chunks))
            service.health.replies += 1
            if call.config.logprobs and any(each.delta.content and each.logprobs is None for each in first.choices):
                raise _no_logprobs()
            size = written if handler.is_cumulative else 0
            usage = batch[-1].usage or usage
            if usage is not None and batch[-1].prompt_logprobs is not None:
                size = reply_bytes(call, service.model, usage)
            written = await self._write(handler, functools.partial(handler.events, number, batch), size) or written
            if len(batch) == most:
                await asyncio.sleep(0)  # nothing above has to wait, and other clients need their turn
        if usage is None:
            return 0
        service.metrics.count(usage)
        return reply_bytes(call, service.model, usage)

    async def _for_each_call(
        self,
        handler: Handler,
        step: Callable[[int], Awaitable[None]],
        then: Callable[[int], Awaitable[None]] | None = None,
    ) -> None:
        """All at once. An abort ends one call's `step`, and an error ends every call's."""

        async def run(number: int) -> None:
            try:
                async with handler.calls[number].work.until_interrupted():
                    await step(number)
            except (InvalidRequestError, UnsupportedError) as error:
                if len(handler.calls) == 1:
                    raise
                kind = UnsupportedError if isinstance(error, UnsupportedError) else InvalidRequestError
                raise kind(f"prompt {number}: {error}") from None
            if then is not None:
                await then(number)

        with self._service.health.awaiting_engine():
            if len(handler.calls) == 1:
                return await run(0)
            try:
                async with asyncio.TaskGroup() as group:
                    for number in range(len(handler.calls)):
                        group.create_task(run(number))
                        await asyncio.sleep(0)  # so that other clients' requests are prepared in between
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _write(
        self, handler: Handler, events: Callable[[], Iterable[Any]], size: int, *, last: bool = False
    ) -> int:
        """Returns how many bytes the events took."""
        async with self._writing:
            parts = await self._format(
                lambda: event_bytes(events(), named=handler.names_events, expected_size=size), size
            )
            data = b"".join(parts) + (DONE if last and handler.ends_with_done else b"")
            if data or last:
                if not self._writer.has_begun:
                    self._service.metrics.first_chunk_seconds.observe(time.perf_counter() - self._began)
                await self._writer.send_events(data, self._ticket, last=last)
            return len(data)

    async def _send_error(self, error: HttpError) -> None:
        if not self._writer.has_begun:
            await error_response(error, self._error_format)(self._scope, self._receive, self._send)
        elif not self._writer.has_ended and (handler := self._handler) is not None:
            events = event_bytes(handler.error_events(error, self._error_format), named=handler.names_events)
            await self._writer.send_events(b"".join(events), self._ticket, last=True)


def _no_logprobs() -> UnsupportedError:
    return UnsupportedError("the engine behind this server left out the logprobs that were asked for")


async def _nothing() -> None:
    pass
