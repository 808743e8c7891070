"""Work beside an engine's thread.

Python's own thread pools hang in a forked child, and take no work once the main thread has ended.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")

_STACK_LOCK = threading.Lock()


class Background:
    """Takes tasks in order, on at most `threads` threads, which live only while there are some."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._name = name
        self._most_threads = threads
        self._reset()
        _all.add(self)

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        outcome: Future[Result] = Future()
        with self._lock:
            self._tasks.append((task, outcome))
            if self._threads < self._most_threads:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
        return outcome

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._threads = 0

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._threads -= 1
                    return
                task, outcome = self._tasks.popleft()
            _complete(outcome, task)


def on_deep_stack(task: Callable[[], Result], size: int, timeout: float) -> Result:
    """For native code that recurses. Stack pages that are never touched cost nothing."""
    outcome: Future[Result] = Future()
    with _STACK_LOCK:
        usual = threading.stack_size(size)
        try:
            threading.Thread(target=_complete, args=(outcome, task), name="framework-deep", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result(timeout)


def _complete(outcome: Future[Result], task: Callable[[], Result]) -> None:
    if not outcome.set_running_or_notify_cancel():
        return
    try:
        outcome.set_result(task())
    except BaseException as error:
        outcome.set_exception(error)


def _reset_all() -> None:
    for each in _all:
        each._reset()


_all: weakref.WeakSet[Background] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
