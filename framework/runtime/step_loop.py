"""The one long-lived thread that runs a model step by step."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, Protocol, TypeVar

from framework.contract.errors import EngineError, InferError, RequestCancelledError, engine_error
from framework.contract.reports import EngineStats
from framework.pipeline.output.generation import Generation
from framework.runtime.changes import Backlog, Change, WaitsFor

Result = TypeVar("Result")


class Stepper(Protocol):
    """A step is `schedule`, `run`, `finish`. Every method but `run` is called under one lock and must be quick.

    It may also have `close`, which is called after the last step however the engine ended, and `interrupt`, which the
    thread that closes the engine calls to cut a running step short. If it leaves work in flight between steps, `settle`
    must complete that. To take new weights under running requests it needs `carry_over(keeps_cache)`, which drops the
    cache of each generation that `keeps_cache` denies, and lets no other request find that of the rest.
    """

    def add(self, generation: Generation) -> None: ...

    def remove(self, generation: Generation) -> None:
        """Called between steps, once for every generation that has ended in any way."""

    def schedule(self) -> Any | None:
        """The next step's plan, or None when there is nothing to do."""

    def run(self, plan: Any) -> Any: ...

    def finish(self, plan: Any, results: Any) -> None: ...

    def stats(self) -> EngineStats: ...

    def flush_cache(self) -> None: ...


class StepLoop:
    def __init__(self, stepper: Stepper, name: str, admits: Callable[[Generation], bool]) -> None:
        """`admits` sees each request as its turn comes, and may fail it."""
        self._admits = admits
        self._stepper: Stepper | None = stepper
        self._live: set[Generation] = set()
        self._held = Backlog()
        self._parked: Backlog | None = None  # while paused: the requests that came since
        self._end: EngineError | None = None  # why no more requests are taken
        self._lock = threading.RLock()
        # Ended generations, or None to wake the thread. SimpleQueue is safe to use from a finaliser.
        self._news: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self.steps = 0
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, args=(stepper,), name=name, daemon=True)
        self._thread.start()

    def call(self, action: Callable[[Stepper], Result]) -> Result:
        with self._lock:
            if self._stepper is None:
                raise self._end_error()
            return action(self._stepper)

    def refuse_own_thread(self) -> None:
        """It would wait for itself."""
        if threading.current_thread() is self._thread:
            raise EngineError("an engine cannot be called from inside one of its own steps")

    def add(self, generations: Sequence[Generation]) -> None:
        def add_all(stepper: Stepper) -> None:
            self._news.put(None)
            for generation in generations:
                generation.thread = self._thread
                if self._held:
                    self._held.append(generation)
                else:
                    self._admit(stepper, generation)

        self.call(add_all)

    def stats(self) -> EngineStats:
        with self._lock:
            stats = self.call(lambda stepper: stepper.stats())
            held = self._held.waiting + (self._parked.waiting if self._parked else 0)
        return stats.model_copy(update={"steps": self.steps, "waiting": stats.waiting + held})

    def change(self, run: Callable[[], Any], finish: Callable[[Any], Result], waits_for: WaitsFor) -> Result:
        outcome: futures.Future[Result] = futures.Future()
        try:
            self.call(lambda _: self._held.append(Change(run, finish, waits_for, outcome)))
            self._news.put(None)
            return outcome.result()
        except BaseException:
            if not outcome.cancel():  # on Ctrl-C it must not be left reading the caller's tensors
                futures.wait([outcome])
            self._news.put(None)
            raise

    @property
    def is_paused(self) -> bool:
        return self._parked is not None

    @property
    def live(self) -> list[Generation]:
        """For a change's `finish`, as the next three are."""
        return [*self._live]

    def pause(self) -> None:
        self._parked = self._parked or Backlog()

    def resume(self) -> None:
        parked, self._parked = self._parked or (), None
        self._held.extendleft(reversed(parked))

    def abort(self) -> None:
        for each in [*self._live, *(self._parked or ())]:
            if isinstance(each, Generation):
                each.fail(RequestCancelledError("the request was aborted by a pause"))

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child has no thread, and may have inherited a held lock
            return
        interrupt = getattr(self._stepper, "interrupt", lambda: None)
        self._shut(EngineError("the engine is closed"))
        interrupt()
        if threading.current_thread() is not self._thread:
            # Once Ctrl-C has interrupted a join, Python takes the thread for ended, and would exit in mid-step.
            self._stopped.wait()
            self._thread.join()

    def _serve(self, stepper: Stepper) -> None:
        try:
            while self._stepper is not None:
                self._step(stepper)
        except BaseException as error:
            self._shut(engine_error("the engine stopped", error))
        finally:
            try:
                getattr(stepper, "close", lambda: None)()
            finally:
                self._stopped.set()

    def _step(self, stepper: Stepper) -> None:
        with self._lock:
            while not self._news.empty():
                self._forget(stepper, self._news.get())
            if self._stepper is None:
                return
            change = self._held.next_change(functools.partial(self._admit, stepper), self._live, self.is_paused)
            plan = None if change or self.is_paused else stepper.schedule()
        if change:
            return self._apply(stepper, change)
        if plan is None:
            news = self._news.get()
            with self._lock:
                self._forget(stepper, news)
            return
        results = stepper.run(plan)
        with self._lock:
            stepper.finish(plan, results)
            self.steps += 1

    def _admit(self, stepper: Stepper, generation: Generation) -> None:
        if self._parked is not None:
            self._parked.append(generation)
        elif self._admits(generation):
            self._live.add(generation)
            stepper.add(generation)
            generation.watch(functools.partial(self._news.put, generation))

    def _apply(self, stepper: Stepper, change: Change) -> None:
        try:
            with self._lock:
                getattr(stepper, "settle", lambda: None)()
            result = change.run()
            with self._lock:
                result = change.finish(result)
        except InferError as error:
            change.outcome.set_exception(error)
        except BaseException as error:
            self._shut(engine_error("the engine stopped", error))
            change.outcome.set_exception(self._end_error())
        else:
            change.outcome.set_result(result)

    def _forget(self, stepper: Stepper, generation: Generation | None) -> None:
        if generation is not None:
            self._live.discard(generation)
            stepper.remove(generation)

    def _shut(self, end: EngineError) -> None:
        with self._lock:
            self._stepper = None
            self._end = self._end or end
            waiting = Backlog([*self._live, *self._held, *(self._parked or ())])
            self._live, self._held, self._parked = set(), Backlog(), None
        waiting.fail(self._end_error)
        self._news.put(None)

    def _end_error(self) -> EngineError:
        """A new one for each caller, since raising an error adds to its traceback."""
        error = EngineError(str(self._end))
        error.__cause__ = self._end and self._end.__cause__
        return error
