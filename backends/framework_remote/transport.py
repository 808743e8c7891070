"""Gets each request to some server: bounded concurrency and rates, balancing, retries and failover."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from framework import AccessError, EngineError, InferError, InvalidRequestError, LoadError, UnsupportedError
from framework_remote.endpoint import Endpoint
from framework_remote.failures import TransientError, UnreachableError
from framework_remote.options import RemoteOptions
from framework_remote.pacing import Pacer
from framework_remote.servers import Server

logger = logging.getLogger("framework.remote")

Result = TypeVar("Result")
Exchange: TypeAlias = Callable[[Endpoint], Awaitable[Result]]

FIRST_BACKOFF = 1.0
LONGEST_BACKOFF = 30.0
LONGEST_RETRY_AFTER = 300.0
_SHUN_SECONDS = 5.0  # how long others are preferred to a server that failed
_GREETING_SECONDS = 30.0
_GREETING_RETRIES = 2
_TIDYING_SECONDS = 5.0


@dataclass(eq=False)
class _Replica:
    endpoint: Endpoint
    known: bool = False  # to serve the same model as the others
    in_flight: int = 0
    last_chosen: float = 0.0
    shunned_until: float = 0.0
    resting_until: float = 0.0  # as its Retry-After asked


class Transport:
    """Used only on the engine's loop."""

    def __init__(self, options: RemoteOptions, describe: Exchange[Server]) -> None:
        self._replicas = [_Replica(Endpoint(url, options)) for url in options.urls()]
        self._describe = describe
        self._server: Server | None = None
        self._max_retries = options.max_retries
        self._slots = asyncio.Semaphore(options.max_concurrency)
        self._requests = Pacer(options.requests_per_minute)
        self.tokens = Pacer(options.tokens_per_minute)
        self.running = 0
        self._random = random.Random()
        self._last_answer = 0.0
        self._outage = (0.0, "")  # when every server was last given up on, and why

    async def aclose(self) -> None:
        await asyncio.gather(*(replica.endpoint.aclose() for replica in self._replicas))

    async def greet(self) -> Server:
        """Asks every server what it runs. One that is down is asked again before it gets any work."""
        retries = min(self._max_retries, _GREETING_RETRIES)
        greetings = (self._retrying(self._describe_in_time, [each], retries, greets=True) for each in self._replicas)
        answers = await asyncio.gather(*greetings, return_exceptions=True)
        down = [answer for answer in answers if isinstance(answer, TransientError)]
        for replica, answer in zip(self._replicas, answers, strict=True):
            if isinstance(answer, Server):
                self._admit(replica, answer)
            elif not isinstance(answer, TransientError):
                raise LoadError(str(answer)) if isinstance(answer, EngineError) else answer
        if self._server is None:
            raise LoadError(str(down[0]))
        for error in down:
            logger.warning("%s; going on with the other servers", error)
        return self._server

    async def run(self, exchange: Exchange[Result], tokens: int | None = None) -> Result:
        """`tokens` estimates what it will use; with None it counts towards no rate."""
        queued = time.monotonic()
        async with self._slots:
            if queued < self._outage[0]:  # a long queue must not wait out the retries of each request in turn
                raise EngineError(self._outage[1])
            self.running += 1
            try:
                return await self._retrying(exchange, self._replicas, self._max_retries, tokens)
            except TransientError as error:
                if isinstance(error, UnreachableError) and self._last_answer < queued:
                    self._outage = (time.monotonic(), str(error))
                raise EngineError(str(error)) from None
            finally:
                self.running -= 1

    async def run_everywhere(self, exchange: Exchange[None]) -> None:
        for replica in self._replicas:
            try:
                await self._retrying(exchange, [replica], self._max_retries)
            except TransientError as error:
                raise EngineError(str(error)) from None

    async def try_everywhere(self, exchange: Exchange[None]) -> None:
        """For tidying up: once each, briefly, and whatever comes of it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIDYING_SECONDS):
                await asyncio.gather(*(self._attempt(exchange, each, greets=True) for each in self._replicas))

    async def _retrying(
        self,
        exchange: Exchange[Result],
        replicas: Sequence[_Replica],
        retries: int,
        tokens: int | None = None,
        *,
        greets: bool = False,
    ) -> Result:
        failed: set[_Replica] = set()
        spent = 0
        while True:
            replica = await self._choose([each for each in replicas if each not in failed], tokens)
            outcome = await self._attempt(exchange, replica, greets=greets)
            if not isinstance(outcome, InferError):
                return outcome
            if not isinstance(outcome, TransientError):
                raise outcome
            self._note_failure(replica, outcome)
            failed.add(replica)
            has_untried = len(failed) < len(replicas)
            if has_untried and isinstance(outcome, UnreachableError):
                continue
            if spent == retries:
                raise type(outcome)(f"{outcome}; gave up after {spent + 1} attempts" if spent else str(outcome))
            spent += 1
            logger.info("retry %d of %d: %s", spent, retries, outcome)
            if not has_untried:
                failed.clear()
                backoff = min(FIRST_BACKOFF * 2 ** (spent - 1), LONGEST_BACKOFF)
                await asyncio.sleep(backoff * self._random.uniform(0.5, 1))

    async def _choose(self, replicas: Sequence[_Replica], tokens: int | None) -> _Replica:
        """The least busy of those that are not resting, preferring those that have not failed lately."""
        if tokens is not None:
            await self.tokens.take(tokens)
        while True:  # a Retry-After may come while this waits its turn
            if tokens is not None:
                await self._requests.take(1)
            now = time.monotonic()
            if (rest := min(each.resting_until for each in replicas) - now) <= 0:
                break
            await asyncio.sleep(rest * self._random.uniform(1, 1.1))

        def preference(each: _Replica) -> tuple[float, ...]:
            return each.resting_until > now, each.shunned_until > now, each.in_flight, each.last_chosen

        chosen = min(replicas, key=preference)
        chosen.last_chosen = now
        return chosen

    async def _attempt(self, exchange: Exchange[Result], replica: _Replica, *, greets: bool) -> Result | InferError:
        """An error is returned as a new one, since the old one's context holds the request and its headers."""
        endpoint = replica.endpoint
        replica.in_flight += 1
        try:
            if not (replica.known or greets):
                await self._readmit(replica)
            result = await exchange(endpoint)
        except TransientError as error:
            return type(error)(endpoint.redact(str(error)), error.retry_after)
        except InferError as error:
            kinds = (InvalidRequestError, UnsupportedError, LoadError, AccessError)
            return next((kind for kind in kinds if isinstance(error, kind)), EngineError)(endpoint.redact(str(error)))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            problem = endpoint.quote(f"{type(error).__name__}: {error}")
            return EngineError(f"{endpoint.url} sent a reply that this backend cannot read ({problem})")
        finally:
            replica.in_flight -= 1
        self._last_answer = time.monotonic()
        return result

    def _note_failure(self, replica: _Replica, error: TransientError) -> None:
        now = time.monotonic()
        replica.shunned_until = now + _SHUN_SECONDS
        if isinstance(error, UnreachableError) and len(self._replicas) > 1:
            replica.known = False  # it may come back with another model, or other flags
            replica.endpoint.forget()
        if (wait := error.retry_after) is None:
            return
        if wait <= LONGEST_RETRY_AFTER:
            replica.resting_until = max(replica.resting_until, now + wait)
        elif len(self._replicas) == 1:
            raise AccessError(f"{error}; it asks for a wait of {wait:.0f} s, and the limit is {LONGEST_RETRY_AFTER:g}")

    async def _describe_in_time(self, endpoint: Endpoint) -> Server:
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                return await self._describe(endpoint)
        except TimeoutError:
            raise UnreachableError(f"{endpoint.url} did not say what it serves in {_GREETING_SECONDS:g} s") from None

    async def _readmit(self, replica: _Replica) -> None:
        try:
            self._admit(replica, await self._describe_in_time(replica.endpoint))
        except InferError as error:  # no fault of the request's, which can go elsewhere
            raise UnreachableError(str(error)) from None

    def _admit(self, replica: _Replica, server: Server) -> None:
        self._server = self._server or server
        if difference := server.difference_from(self._server):
            raise LoadError(f"{replica.endpoint.url} differs from the other servers: {difference}")
        replica.known = True
