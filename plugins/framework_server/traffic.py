"""The requests that the server holds: their share of the queue, and the ways in which one is ended early."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from framework import InvalidRequestError
from framework_server.failures import HttpError
from framework_server.options import ServerOptions

_BODIES_AT_ONCE = 32  # of the largest size; smaller ones share the room
_SLOW_CLIENT_SECONDS = 2


def _full(what: str) -> HttpError:
    return HttpError(429, f"the server is full ({what}); try again soon", "rate_limit_exceeded")


class Interruptible:
    """A stretch of a task's work that other tasks can end."""

    def __init__(self) -> None:
        self.interrupted = False
        self._timer: asyncio.Timeout | None = None

    def interrupt(self) -> None:
        if self._timer is not None and not self._timer.expired():
            self._timer.reschedule(0)
        self.interrupted = True

    @contextlib.asynccontextmanager
    async def until_interrupted(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Leaves the block quietly when interrupted, which running out of `seconds` also counts as."""
        timer = asyncio.timeout(0 if self.interrupted else seconds)
        try:
            async with timer as self._timer:
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            self.interrupted = True
        finally:
            self._timer = None


class ClientWait:
    """Times a request's waits for its client, to send or to read. Every chunk enters it, so it sets no timer."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._since: float | None = None

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._earlier += self.current()
        self._since = None

    def current(self) -> float:
        return 0 if self._since is None else time.monotonic() - self._since

    def in_all(self) -> float:
        """All of its waits so far, so that a trickle counts too; but 0 unless it is waiting now."""
        return 0 if self._since is None else self._earlier + self.current()


class Ticket:
    """One request's share of the server's queue and memory."""

    def __init__(self, traffic: "Traffic") -> None:
        self._traffic = traffic
        self.work = Interruptible()
        self.reason: HttpError | None = None
        self.choices = self.size = 0
        self.client_wait = ClientWait()

    def hold_choices(self, count: int) -> None:
        traffic, limit = self._traffic, self._traffic.options.max_queue
        if count > limit:
            raise InvalidRequestError(f"the request has {count} choices in all, and --max-queue is {limit}")
        self._require_room(traffic.choices - self.choices + count - limit, "choices", f"--max-queue is {limit}")
        traffic.choices += count - self.choices
        self.choices = count

    def hold_bytes(self, more: int) -> None:
        traffic, limit = self._traffic, _BODIES_AT_ONCE * self._traffic.options.max_body_bytes
        self._require_room(traffic.size + more - limit, "size", "it holds too many large requests")
        traffic.size += more
        self.size += more

    def _require_room(self, missing: int, share: str, cause: str) -> None:
        if missing > 0 and not self._traffic.evict_slow_clients(
            missing, lambda other: getattr(other, share) * (other is not self)
        ):
            raise _full(cause)

    def release(self) -> None:
        self._traffic.choices -= self.choices
        self._traffic.size -= self.size
        self.choices = self.size = 0

    def end(self, reason: HttpError) -> None:
        self.reason = self.reason or reason
        self.work.interrupt()


class Traffic:
    """Used only from the server's loop."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.choices = self.size = 0
        self._tickets: set[Ticket] = set()

    @property
    def requests(self) -> int:
        return len(self._tickets)

    @contextlib.asynccontextmanager
    async def admit(self, ticket: Ticket) -> AsyncIterator[None]:
        """Raises the reason if the block is ended early."""
        seconds, finished = self.options.request_timeout, False
        self._tickets.add(ticket)
        try:
            ticket.hold_choices(1)  # so that a full server refuses before it reads a body
            async with ticket.work.until_interrupted(seconds):
                yield
                finished = True
        finally:
            self._tickets.remove(ticket)
            ticket.release()
        if not finished:
            raise ticket.reason or HttpError(504, f"the request took more than {seconds:g} s (--request-timeout)")

    def evict_slow_clients(self, needed: int, share_of: Callable[[Ticket], int]) -> bool:
        """A full server ends requests that only wait for their clients, the slowest first, if that makes the room."""
        slow = [each for each in self._tickets if each.client_wait.in_all() >= _SLOW_CLIENT_SECONDS and share_of(each)]
        if sum(map(share_of, slow)) < needed:
            return False
        slow.sort(key=lambda each: each.client_wait.in_all())
        while needed > 0:
            ticket = slow.pop()
            needed -= share_of(ticket)
            ticket.release()
            ticket.end(_full("this client was too slow to keep its place"))
        return True

    def end_all(self) -> None:
        for ticket in self._tickets:
            ticket.end(HttpError(503, "the server is shutting down"))
