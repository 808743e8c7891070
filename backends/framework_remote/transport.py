"""Gets each request to some server: bounded concurrency and rates, balancing, retries and failover."""

import asyncio
import contextlib
import functools
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from framework import AccessError, EngineError, InferError, InvalidRequestError, LoadError, UnsupportedError
from framework_remote.endpoint import Endpoint
from framework_remote.failures import ModelChangedError, TransientError, UnreachableError
from framework_remote.options import RemoteOptions
from framework_remote.rate_limit import RateLimiter
from framework_remote.server_info import ServerInfo

logger = logging.getLogger("framework.remote")

Result = TypeVar("Result")
Operation: TypeAlias = Callable[[Endpoint], Awaitable[Result]]

FIRST_BACKOFF = 1.0
LONGEST_BACKOFF = 30.0
LONGEST_RETRY_AFTER = 300.0
_AVOID_SECONDS = 5.0  # how long others are preferred to a server that failed
RECHECK_SECONDS = 10.0  # a proxy hides a restart, and some servers swap models without one
_PROBE_SECONDS = 30.0
_PROBE_RETRIES = 2
_CLEANUP_SECONDS = 5.0


@dataclass(eq=False)
class _Replica:
    endpoint: Endpoint
    checked_at: float = -math.inf  # when it was asked what it runs, if it then ran the engine's model
    checking: asyncio.Task[InferError | None] | None = None
    last_answer: float = 0.0
    in_flight: int = 0
    last_chosen: float = 0.0
    avoided_until: float = 0.0
    retry_at: float = 0.0  # as its Retry-After asked


def _final(error: TransientError) -> EngineError:
    return (LoadError if isinstance(error, ModelChangedError) else EngineError)(str(error))


class Transport:
    """Used only on the engine's loop."""

    def __init__(self, options: RemoteOptions, describe: Operation[ServerInfo]) -> None:
        self._replicas = [_Replica(Endpoint(url, options)) for url in options.urls()]
        self._describe = describe
        self._server: ServerInfo | None = None
        self._max_retries = options.max_retries
        self._slots = asyncio.Semaphore(options.max_concurrency)
        self._requests = RateLimiter(options.requests_per_minute)
        self.tokens = RateLimiter(options.tokens_per_minute)
        self.running = 0
        self._random = random.Random()
        self._last_answer = 0.0
        self._outage = (0.0, UnreachableError(""))  # when every server was last given up on, and why

    async def aclose(self) -> None:
        await asyncio.gather(*(replica.endpoint.aclose() for replica in self._replicas))

    async def discover(self) -> ServerInfo:
        """Asks every server what it runs. One that is down is asked again before it gets any work."""
        retries = min(self._max_retries, _PROBE_RETRIES)
        probes = (self._retrying(self._describe_in_time, [each], retries, probing=True) for each in self._replicas)
        answers = await asyncio.gather(*probes, return_exceptions=True)
        down = [answer for answer in answers if isinstance(answer, TransientError)]
        for replica, answer in zip(self._replicas, answers, strict=True):
            if isinstance(answer, ServerInfo):
                self._server = self._server or answer
                if difference := answer.difference_from(self._server):
                    raise LoadError(f"{replica.endpoint.url} differs from the other servers: {difference}")
                replica.checked_at = time.monotonic()
            elif not isinstance(answer, TransientError):
                raise LoadError(str(answer)) if isinstance(answer, EngineError) else answer
        if self._server is None:
            raise LoadError(str(down[0]))
        for replica in self._replicas if self._server.states_model else ():
            replica.endpoint.on_new_connection = functools.partial(self._check, replica)
        for error in down:
            logger.warning("%s; going on with the other servers", error)
        return self._server

    async def run(self, operation: Operation[Result], tokens: int | None = None) -> Result:
        """`tokens` estimates what it will use; with None it counts towards no rate."""
        queued = time.monotonic()
        async with self._slots:
            if queued < self._outage[0]:  # a long queue must not wait out the retries of each request in turn
                raise _final(self._outage[1])
            self.running += 1
            try:
                return await self._retrying(operation, self._replicas, self._max_retries, tokens)
            except TransientError as error:
                if isinstance(error, UnreachableError) and self._last_answer < queued:
                    self._outage = (time.monotonic(), type(error)(str(error)))
                raise _final(error) from None
            finally:
                self.running -= 1

    async def run_everywhere(self, operation: Operation[None]) -> None:
        for replica in self._replicas:
            try:
                await self._retrying(operation, [replica], self._max_retries)
            except TransientError as error:
                raise _final(error) from None

    async def try_everywhere(self, operation: Operation[None]) -> None:
        """For cleanup: once each, briefly, and whatever comes of it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLEANUP_SECONDS):
                await asyncio.gather(*(self._attempt(operation, each, probing=True) for each in self._replicas))

    async def _retrying(
        self,
        operation: Operation[Result],
        replicas: Sequence[_Replica],
        retries: int,
        tokens: int | None = None,
        *,
        probing: bool = False,
    ) -> Result:
        failed: set[_Replica] = set()
        spent = 0
        while True:
            replica = await self._choose([each for each in replicas if each not in failed], tokens)
            outcome = await self._attempt(operation, replica, probing=probing)
            if not isinstance(outcome, InferError):
                return outcome
            if not isinstance(outcome, TransientError):
                raise outcome
            self._note_failure(replica, outcome)
            failed.add(replica)
            has_untried = len(failed) < len(replicas)
            if has_untried and isinstance(outcome, UnreachableError):
                continue
            if isinstance(outcome, ModelChangedError) and len(replicas) == 1:
                raise outcome
            if spent == retries:
                raise type(outcome)(f"{outcome}; gave up after {spent + 1} attempts" if spent else str(outcome))
            spent += 1
            logger.info("retry %d of %d: %s", spent, retries, outcome)
            if not has_untried:
                failed.clear()
                backoff = min(FIRST_BACKOFF * 2 ** (spent - 1), LONGEST_BACKOFF)
                await asyncio.sleep(backoff * self._random.uniform(0.5, 1))

    async def _choose(self, replicas: Sequence[_Replica], tokens: int | None) -> _Replica:
        """The least busy of those with no Retry-After pending, preferring those that have not failed lately."""
        if tokens is not None:
            await self.tokens.take(tokens)
        while True:  # a Retry-After may come while this waits its turn
            if tokens is not None:
                await self._requests.take(1)
            now = time.monotonic()
            if (rest := min(each.retry_at for each in replicas) - now) <= 0:
                break
            await asyncio.sleep(rest * self._random.uniform(1, 1.1))

        def preference(each: _Replica) -> tuple[float, ...]:
            return each.retry_at > now, each.avoided_until > now, each.in_flight, each.last_chosen

        chosen = min(replicas, key=preference)
        chosen.last_chosen = now
        return chosen

    async def _attempt(self, operation: Operation[Result], replica: _Replica, *, probing: bool) -> Result | InferError:
        """An error is returned as a new one, since the old one's context holds the request and its headers."""
        endpoint = replica.endpoint
        replica.in_flight += 1
        try:
            if not probing:
                await self._check_if_due(replica)
            result = await operation(endpoint)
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
        self._last_answer = replica.last_answer = time.monotonic()
        return result

    def _note_failure(self, replica: _Replica, error: TransientError) -> None:
        now = time.monotonic()
        replica.avoided_until = now + _AVOID_SECONDS
        if isinstance(error, UnreachableError) or (self._states_model and error.retry_after is None):
            replica.checked_at = -math.inf  # it may come back with another model, or other flags
            replica.endpoint.clear_cache()
        if (wait := error.retry_after) is None:
            return
        if wait <= LONGEST_RETRY_AFTER:
            replica.retry_at = max(replica.retry_at, now + wait)
        elif len(self._replicas) == 1:
            raise AccessError(f"{error}; it asks for a wait of {wait:.0f} s, and the limit is {LONGEST_RETRY_AFTER:g}")

    async def _describe_in_time(self, endpoint: Endpoint) -> ServerInfo:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._describe(endpoint)
        except TimeoutError:
            raise UnreachableError(f"{endpoint.url} did not say what it serves in {_PROBE_SECONDS:g} s") from None

    @property
    def _states_model(self) -> bool:
        return self._server is not None and self._server.states_model

    async def _check_if_due(self, replica: _Replica) -> None:
        now = time.monotonic()
        if self._states_model and now - replica.checked_at > RECHECK_SECONDS:
            if replica.in_flight == 1 and now - replica.last_answer > RECHECK_SECONDS:
                replica.endpoint.clear_cache()
            await self._check(replica, now - RECHECK_SECONDS)
        elif replica.checked_at == -math.inf:
            await self._check(replica, 0)

    async def _check(self, replica: _Replica, since: float) -> None:
        """Raises unless the server ran the engine's model at some time after `since`. Callers share one question."""
        while replica.checked_at < since:
            if replica.checking is None or replica.checking.done():
                replica.checking = asyncio.create_task(self._ask_again(replica))
            if (error := await asyncio.shield(replica.checking)) is not None:
                raise type(error)(str(error))

    async def _ask_again(self, replica: _Replica) -> InferError | None:
        asked, expected = time.monotonic(), self._server
        found = await self._attempt(self._describe_in_time, replica, probing=True)
        if isinstance(found, ServerInfo):
            # One that no longer says, as when a key is revoked, is left to refuse the request itself.
            is_silent = self._states_model and not found.states_model
            difference = expected and not is_silent and found.difference_from(expected)
            if not difference:
                replica.checked_at = asked
                return None
        elif isinstance(found, LoadError):
            difference = str(found)
        else:  # no fault of the request's, which can go elsewhere
            return found if isinstance(found, AccessError) else UnreachableError(str(found))
        return ModelChangedError(
            f"{replica.endpoint.url} does not run the model that this engine was loaded on: {difference}"
        )
