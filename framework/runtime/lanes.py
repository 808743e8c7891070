"""Work that an event loop hands to threads, kept apart by size so that no small request waits behind large ones.

Python code shares the GIL, so a few threads for large tasks finish them as soon as many would, and slow the rest less.
"""

import asyncio
import bisect
import contextvars
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from framework.contract.requests import CONSTRAINTS
from framework.pipeline.background import Background
from framework.pipeline.loading.machine import available_cores

Result = TypeVar("Result")

SMALL_TASK = 1 << 14  # bytes; about a millisecond of work
_LANE_STARTS = (SMALL_TASK, 1 << 17, 1 << 20)
_ITEM_BYTES = 16
_NUMBER_BYTES = 4
_COMPILING_THREADS = 8
_MAY_COMPILE = (*CONSTRAINTS, "structured_outputs_regex", "tools")


@functools.cache
def _lane(number: int) -> Background:
    """Lane 0 is for small requests with a grammar, whose size says nothing of how long it takes to compile."""
    threads = min(max(available_cores() // 4, 1), 4) if number else _COMPILING_THREADS
    return Background(f"framework-lane-{number}", threads)


async def run_in_lane(task: Callable[[], Result], size: int, *, compiles: bool = False) -> Result:
    """`size` is about how many bytes the task reads or writes. One that is cancelled while it waits never runs."""
    if not (number := bisect.bisect_right(_LANE_STARTS, size)) and not compiles:
        return await asyncio.to_thread(task)
    return await asyncio.wrap_future(_lane(number).submit(functools.partial(contextvars.copy_context().run, task)))


async def prepare_in_lane(prepare: Callable[[Any, Any], Result], request: Any, config: Any) -> Result:
    given = [vars(each) if isinstance(each, BaseModel) else each for each in (request, config)]
    compiles = any(each.get(name) for each in given if isinstance(each, Mapping) for name in _MAY_COMPILE)
    size = size_of(given)
    if isinstance(given[0], Mapping) and given[0].get("images"):  # a small file may hold many pixels
        size = max(size, SMALL_TASK)
    return await run_in_lane(functools.partial(prepare, request, config), size, compiles=compiles)


def size_of(values: list[Any]) -> int:
    """It stops counting at the last lane, so it is quick whatever it is given."""
    size, waiting = 0, [*values]
    while waiting and size < _LANE_STARTS[-1]:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
            size += _NUMBER_BYTES * len(value)
        elif isinstance(value, list | tuple | dict):
            size += _ITEM_BYTES * len(value)
            if size < _LANE_STARTS[-1]:
                waiting += value.values() if isinstance(value, dict) else value
    return size
