"""Rows in flight: running them together on a loop of their own, and counting those that fail side by side."""

import asyncio
import functools
import queue
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from framework.contract.errors import EngineError, InferError, one_line
from framework.runtime.async_engine import LoopThread

Item = TypeVar("Item")
Result = TypeVar("Result")


def as_finished(
    items: Iterable[Item], work: Callable[[Item], Awaitable[Result]], limit: int
) -> Generator[tuple[Item, Result | InferError], None, None]:
    """Reads at most `limit` items ahead. Closing this cancels the work that is under way."""
    finished: queue.SimpleQueue[tuple[Item, Any]] = queue.SimpleQueue()
    pending, closing = 0, False

    async def attempt(item: Item) -> None:
        if closing:  # an engine that blocks the loop would otherwise work through all that is queued
            return
        try:
            finished.put((item, await work(item)))
        except InferError as error:
            finished.put((item, error))
        except (Exception, asyncio.CancelledError, SystemExit) as error:  # a plugin's engine may raise anything
            finished.put((item, EngineError(f"the request failed: {one_line(error)}")))

    def start(item: Item) -> None:
        loop.spawn(attempt(item))

    def drain(down_to: int) -> Iterator[tuple[Item, Any]]:
        nonlocal pending
        while pending > down_to or not finished.empty():
            pending -= 1
            yield finished.get()

    loop = LoopThread("framework-job")
    try:
        for item in items:
            loop.soon(functools.partial(start, item))
            pending += 1
            yield from drain(limit - 1)
        yield from drain(0)
    finally:
        closing = True
        loop.close()


class Streaks:
    """Counts failures that are neighbours in the input.

    Counting them as they finish would not do: bad rows fail at once, while the good ones between them take time.
    """

    def __init__(self) -> None:
        self._started = 0
        self._pending: set[int] = set()
        self._before: dict[int, int] = {}  # by row that has yet to finish: the failures just before it
        self._after: dict[int, int] = {}

    def start(self) -> int:
        self._pending.add(self._started)
        self._started += 1
        return self._started - 1

    def finish(self, turn: int, *, failed: bool) -> int:
        """The length of the run of failures that this row is in."""
        self._pending.remove(turn)
        before, after = self._before.pop(turn, 0), self._after.pop(turn, 0)
        if not failed:
            return 0
        length, first, last = before + 1 + after, turn - before, turn + after
        if first - 1 in self._pending:
            self._after[first - 1] = length
        if last + 1 in self._pending or last + 1 == self._started:
            self._before[last + 1] = length
        return length
