"""The requests that the server holds: their share of the queue, and the ways in which one is ended early."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from framework import InvalidRequestError
from framework_server.failures import HttpError
from framework_server.options import ServerOptions

_BODIES_AT_ONCE = 32  # of the largest size; smaller ones share the room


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


class Ticket:
    """One request's hold on the server."""

    def __init__(self, traffic: "Traffic") -> None:
        self._traffic = traffic
        self.work = Interruptible()
        self.reason: HttpError | None = None
        self.choices = self.size = 0

    def hold_choices(self, count: int) -> None:
        traffic, limit = self._traffic, self._traffic.options.max_queue
        if count > limit:
            raise InvalidRequestError(f"the request has {count} choices in all, and --max-queue is {limit}")
        if traffic.choices - self.choices + count > limit:
            raise _full(f"--max-queue is {limit}")
        traffic.choices += count - self.choices
        self.choices = count

    def hold_bytes(self, more: int) -> None:
        traffic = self._traffic
        if traffic.size + more > _BODIES_AT_ONCE * traffic.options.max_body_bytes:
            raise _full("it holds too many large requests")
        traffic.size += more
        self.size += more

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
    async def admit(self) -> AsyncIterator[Ticket]:
        """Raises the reason if the block is ended early."""
        ticket, seconds, finished = Ticket(self), self.options.request_timeout, False
        self._tickets.add(ticket)
        try:
            ticket.hold_choices(1)  # so that a full server refuses before it reads a body
            async with ticket.work.until_interrupted(seconds):
                yield ticket
                finished = True
        finally:
            self._tickets.remove(ticket)
            self.choices -= ticket.choices
            self.size -= ticket.size
        if not finished:
            raise ticket.reason or HttpError(504, f"the request took more than {seconds:g} s (--request-timeout)")

    def end_all(self) -> None:
        for ticket in self._tickets:
            ticket.end(HttpError(503, "the server is shutting down"))
