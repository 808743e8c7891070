"""Changes to a running model: new weights, adapters, pauses and sleep. Each takes its turn among the requests."""

from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from framework.contract.errors import EngineError, InvalidRequestError
from framework.pipeline.output.generation import Generation

# What an update does with running requests: lets them finish, or carries them over with their cache recomputed or kept.
RunningRequests: TypeAlias = Literal["finish", "recompute", "keep"]
PauseMode: TypeAlias = Literal["keep", "wait", "abort"]
SleepLevel: TypeAlias = Literal[1, 2]
WaitsFor: TypeAlias = Callable[[Generation], bool] | None


def check_change(*, running: object = "finish", mode: object = "keep", level: object = 1) -> None:
    """Refuses an unknown value for an argument of `update_weights`, `pause` or `sleep`."""
    for name, value, kind in (
        ("running", running, RunningRequests),
        ("mode", mode, PauseMode),
        ("level", level, SleepLevel),
    ):
        if value not in get_args(kind):
            raise InvalidRequestError(f"{name} must be {' or '.join(map(repr, get_args(kind)))}, not {value!r:.40}")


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


def paused_error() -> InvalidRequestError:
    return InvalidRequestError(
        "this would wait for ever, since the engine is paused with requests unfinished; "
        'call resume() first, or update with running="recompute"'
    )


class Change(NamedTuple):
    """Like a step, it has a long part and a quick one under the lock. If `run` raises InferError, nothing changed."""

    run: Callable[[], Any]
    finish: Callable[[Any], Any]
    waits_for: WaitsFor  # which of the requests that came before it
    outcome: futures.Future[Any]

    def claim(self) -> bool:
        """False if it has begun already, or its caller has given up."""
        return not (self.outcome.running() or self.outcome.done()) and self.outcome.set_running_or_notify_cancel()


class Backlog(deque[Change | Generation]):
    """A change, and all that came after it."""

    @property
    def waiting(self) -> int:
        return sum(isinstance(each, Generation) and not each.done for each in self)

    def next_change(self, admit: Callable[[Generation], None], live: set[Generation], is_paused: bool) -> Change | None:
        """Admits the requests whose turn has come. The change that it returns stays first while it runs."""
        while self:
            if isinstance(first := self[0], Change):
                must_wait = first.waits_for and not first.outcome.done() and any(map(first.waits_for, live))
                if must_wait and not is_paused:
                    return None
                if first.claim():
                    if not must_wait:
                        return first
                    first.outcome.set_exception(paused_error())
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
