"""One request for generation, from its body to its last byte. However it ends, the engine's work ends with it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from framework import ChatCompletionResponse, InvalidRequestError, UnsupportedError
from framework_server.bodies import Fields, parse_body, read_body
from framework_server.failures import HttpError, Wording, as_http_error, error_response, wording_for
from framework_server.model import ServedModel
from framework_server.plan import Plan
from framework_server.reply_size import limit_reply
from framework_server.service import Service
from framework_server.traffic import Ticket
from framework_server.wire import DONE, as_events, json_response

_CLIENT_LEFT = 499
_MOST_CHUNKS_A_WRITE = 256
_GOODBYE_SECONDS = 2  # for an error to reach a client that may have stopped reading
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Dialect(NamedTuple):
    plan: Callable[[Fields, ServedModel], Plan]
    wording: Wording


DialectChoice: TypeAlias = Callable[[Fields], Dialect]


class GenerationRoute:
    """An ASGI endpoint, since a Response cannot notice that its client has left before it has begun."""

    def __init__(self, service: Service, path: str, dialect_for: DialectChoice) -> None:
        self.service = service
        self.path = path
        self.dialect_for = dialect_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, scope, receive, send).run()


class _Exchange:
    def __init__(self, route: GenerationRoute, scope: Scope, receive: Receive, send: Send) -> None:
        self._route = route
        self._service = route.service
        self._scope, self._receive, self._send = scope, receive, send
        self._wording = wording_for(route.path)
        self._began = time.perf_counter()
        self._head: asyncio.Future[None] | None = None  # of a stream; done once it has been sent
        self._replied = False

    async def run(self) -> None:
        status, metrics = 200, self._service.metrics
        try:
            async with self._service.traffic.admit() as ticket:
                await self._answer(ticket)
            metrics.request_seconds.observe(time.perf_counter() - self._began)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error = as_http_error(cause)
            status = self._wording(error)[0]
            if error.status == 500:
                self._service.health.doubt()
            with contextlib.suppress(TimeoutError, OSError):
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await self._send_error(error)
        metrics.requests.labels(self._route.path, status).inc()

    async def _answer(self, ticket: Ticket) -> None:
        service = self._service
        body = await read_body(Request(self._scope, self._receive), ticket, service.options.max_body_bytes)
        plan = await run_in_threadpool(self._plan, body)
        del body
        ticket.hold_choices(sum(job.choices for job in plan.jobs))
        abortable = {job for job in plan.jobs if job.rid is not None}
        service.abortable |= abortable
        watcher = asyncio.create_task(self._end_when_client_leaves(ticket))
        try:
            await (self._stream(plan) if plan.jobs[0].config.stream else self._reply_whole(plan))
        finally:
            watcher.cancel()
            service.abortable -= abortable

    def _plan(self, body: bytearray) -> Plan:
        fields = parse_body(body)
        dialect = self._route.dialect_for(fields)
        self._wording = dialect.wording
        plan = dialect.plan(fields, self._service.model)
        limit_reply(plan.jobs, self._service.model)
        return plan

    async def _end_when_client_leaves(self, ticket: Ticket) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        ticket.end(HttpError(_CLIENT_LEFT, "the client left"))

    async def _reply_whole(self, plan: Plan) -> None:
        service = self._service
        responses: list[ChatCompletionResponse | None] = [None] * len(plan.jobs)

        async def ask(number: int) -> None:
            job = plan.jobs[number]
            responses[number] = response = await service.engine.infer_async(job.request, job.config)
            service.health.replies += 1
            service.metrics.count(response.usage)
            if job.config.logprobs and any(each.message.content and each.logprobs is None for each in response.choices):
                raise _no_logprobs()

        await self._for_each_job(plan, ask)
        reply = await run_in_threadpool(lambda: json_response(plan.whole(responses)))
        self._replied = True
        await reply(self._scope, self._receive, self._send)

    async def _stream(self, plan: Plan) -> None:
        """Every job is checked before any chunk is sent, and the status waits for the first, so it can tell of both."""
        streams: dict[int, Any] = {}
        finished: set[int] = set()

        async def start(number: int) -> None:
            job = plan.jobs[number]
            streams[number] = chunks = aiter(await self._service.engine.infer_async(job.request, job.config))
            if hasattr(chunks, "aclose"):
                closing.push_async_callback(chunks.aclose)

        async def relay(number: int) -> None:
            if number in streams:
                await self._relay(plan, number, streams[number])
                finished.add(number)

        async def after_relay(number: int) -> None:
            if number not in finished:
                await getattr(streams.get(number), "aclose", _nothing)()
                await self._write(as_events(plan.abort_events(number)))

        async with contextlib.AsyncExitStack() as closing:
            await self._for_each_job(plan, start)
            await self._for_each_job(plan, relay, after_relay)
        await self._write(as_events(plan.last_events()) + (DONE if plan.ends_with_done else b""), last=True)

    async def _relay(self, plan: Plan, number: int, chunks: Any) -> None:
        health, usage = self._service.health, None
        wants_logprobs = plan.jobs[number].config.logprobs
        async for first in chunks:
            batch = [first]
            while getattr(chunks, "ready", False) and len(batch) < _MOST_CHUNKS_A_WRITE:
                batch.append(await anext(chunks))
            health.replies += 1
            usage = batch[-1].usage or usage
            if wants_logprobs and any(each.delta.content and each.logprobs is None for each in first.choices):
                raise _no_logprobs()
            if data := as_events(plan.events(number, batch)):
                await self._write(data)
            if len(batch) == _MOST_CHUNKS_A_WRITE:
                await asyncio.sleep(0)  # nothing above has to wait, and other clients need their turn
        if usage is not None:
            self._service.metrics.count(usage)

    async def _for_each_job(
        self, plan: Plan, step: Callable[[int], Awaitable[None]], then: Callable[[int], Awaitable[None]] | None = None
    ) -> None:
        """All at once. An abort ends one job's `step`, and an error ends every job's."""

        async def run(number: int) -> None:
            try:
                async with plan.jobs[number].work.until_interrupted():
                    await step(number)
            except (InvalidRequestError, UnsupportedError) as error:
                if len(plan.jobs) == 1:
                    raise
                kind = UnsupportedError if isinstance(error, UnsupportedError) else InvalidRequestError
                raise kind(f"prompt {number}: {error}") from None
            if then is not None:
                await then(number)

        with self._service.health.awaiting_engine():
            if len(plan.jobs) == 1:
                return await run(0)
            try:
                async with asyncio.TaskGroup() as group:
                    for number in range(len(plan.jobs)):
                        group.create_task(run(number))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if self._head is None:
            self._service.metrics.first_chunk_seconds.observe(time.perf_counter() - self._began)
            head = {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]}
            self._head = asyncio.ensure_future(self._send(head))
        if not self._head.done():  # several jobs may be writing, and any of them may be cancelled
            await asyncio.shield(self._head)
        self._replied = self._replied or last
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send_error(self, error: HttpError) -> None:
        if self._replied:
            return
        if self._head is None:
            await error_response(error, self._wording)(self._scope, self._receive, self._send)
        else:
            await self._write(as_events([self._wording(error)[1]]), last=True)


def _no_logprobs() -> UnsupportedError:
    return UnsupportedError("the engine behind this server left out the logprobs that were asked for")


async def _nothing() -> None:
    pass
