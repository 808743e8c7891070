"""What happened while one request was answered."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework_scaffolding.tasks import Output, Task


@dataclass(kw_only=True)
class Step:
    """A task that has ended. Two steps are equal whatever their times and cache hits."""

    path: tuple[int, ...]  # the choice, then the task's number within each controller down to its own
    task: Task
    result: Any = None
    error: Exception | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    inexact: Sequence[str] = ()
    weight_version: int | str | None = None
    cached_tokens: int = field(default=0, compare=False)
    started: float = field(default=0.0, compare=False)  # seconds after the request
    seconds: float = field(default=0.0, compare=False)


class Record:
    """Written on the controllers' loop, and read from any thread."""

    def __init__(self) -> None:
        self.outputs: dict[int, Output] = {}
        self._steps: list[Step] = []
        self._listeners: list[Callable[[Step], object]] = []
        self._lock = threading.RLock()
        self._start = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._start

    def add(self, step: Step) -> None:
        with self._lock:
            self._steps.append(step)
            for listener in self._listeners:
                listener(step)

    def listen(self, listener: Callable[[Step], object]) -> None:
        """Calls `listener`, which must not block, with every step from the first on."""
        with self._lock:
            for step in self._steps:
                listener(step)
            self._listeners.append(listener)

    def trace(self) -> list[Step]:
        with self._lock:
            return sorted(self._steps, key=lambda step: step.path)

    def collections(self) -> dict[str, Any]:
        trace = self.trace()
        roles = {role: [step for step in trace if step.task.role == role] for role in {s.task.role: 0 for s in trace}}
        return {
            "tokens": _tokens(trace) | {"by_role": {role: _tokens(steps) for role, steps in roles.items()}},
            "timings": {
                "seconds": max((step.started + step.seconds for step in trace), default=0.0),
                "by_role": {role: sum(step.seconds for step in steps) for role, steps in roles.items()},
            },
            "trace": trace,
        }


def _tokens(steps: Sequence[Step]) -> dict[str, Any]:
    return {name: sum(getattr(step, name) for step in steps) for name in ("prompt_tokens", "completion_tokens")}
