"""Changes to a running model: new weights, adapters and sleep. Each takes its turn among the requests."""

from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.contract.errors import EngineError
from framework.pipeline.output.generation import Generation


@dataclass
class ModelState:
    """What the changes so far mean for a request whose turn has come."""

    weight_version: int = 0
    is_asleep: bool = False

    def admits(self, generation: Generation) -> bool:
        if self.is_asleep:
            generation.fail(EngineError("the engine is asleep; call wake() first"))
            return False
        generation.weight_version = self.weight_version
        return True


class Change(NamedTuple):
    """Like a step, it has a long part and a quick one under the lock. If `run` raises InferError, nothing changed."""

    run: Callable[[], Any]
    finish: Callable[[Any], Any]
    drains: bool  # whether it waits for the requests that came before it
    outcome: futures.Future[Any]

    def claim(self) -> bool:
        """False if it has begun already, or its caller has given up."""
        return not (self.outcome.running() or self.outcome.done()) and self.outcome.set_running_or_notify_cancel()


class Backlog(deque[Change | Generation]):
    """A change, and all that came after it."""

    @property
    def waiting(self) -> int:
        return sum(isinstance(each, Generation) and not each.done for each in self)

    def next_change(self, admit: Callable[[Generation], None], is_idle: Callable[[], bool]) -> Change | None:
        """Admits the requests whose turn has come. The change that it returns stays first while it runs."""
        while self:
            if isinstance(first := self[0], Change):
                if first.drains and not (first.outcome.done() or is_idle()):
                    return None
                if first.claim():
                    return first
            self.popleft()
            if isinstance(first, Generation):
                admit(first)
        return None

    def fail(self, new_error: Callable[[], EngineError]) -> None:
        for each in self:
            if isinstance(each, Generation):
                each.fail(new_error())
            elif each.claim():
                each.outcome.set_exception(new_error())
