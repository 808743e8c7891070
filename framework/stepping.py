"""The base of backends that run a model step by step, on one long-lived thread."""

import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from framework.capabilities import Capabilities
from framework.engine import InferEngine
from framework.errors import EngineError, engine_error
from framework.generation import Generation
from framework.options import EngineOptions
from framework.preparation import ModelText
from framework.reports import EngineInfo, EngineStats

Result = TypeVar("Result")


class Stepper(Protocol):
    """A step is `schedule`, `run`, `finish`. Every method but `run` is called under one lock and must be quick.

    It may also have `close`, which is called after the last step however the engine ended, and `interrupt`, which the
    thread that closes the engine calls to cut a running step short.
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


class _StepLoop:
    def __init__(self, stepper: Stepper, name: str) -> None:
        self._stepper: Stepper | None = stepper
        self._live: set[Generation] = set()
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

    def add(self, generations: Sequence[Generation]) -> None:
        def add_all(stepper: Stepper) -> None:
            self._news.put(None)
            for generation in generations:
                self._live.add(generation)
                stepper.add(generation)
                generation.watch(functools.partial(self._news.put, generation))

        self.call(add_all)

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
            plan = stepper.schedule()
        if plan is None:
            news = self._news.get()
            with self._lock:
                self._forget(stepper, news)
            return
        results = stepper.run(plan)
        with self._lock:
            stepper.finish(plan, results)
            self.steps += 1

    def _forget(self, stepper: Stepper, generation: Generation | None) -> None:
        if generation is not None:
            self._live.discard(generation)
            stepper.remove(generation)

    def _shut(self, end: EngineError) -> None:
        with self._lock:
            self._stepper = None
            self._end = self._end or end
            live, self._live = self._live, set()
        for generation in live:
            generation.fail(self._end_error())
        self._news.put(None)

    def _end_error(self) -> EngineError:
        """A new one for each caller, since raising an error adds to its traceback."""
        error = EngineError(str(self._end))
        error.__cause__ = self._end and self._end.__cause__
        return error


class SteppingEngine(InferEngine):
    """If the stepper raises, every caller gets the cause at once, and so does every later call."""

    def __init__(
        self, stepper: Stepper, info: EngineInfo, capabilities: Capabilities, text: ModelText, options: EngineOptions
    ) -> None:
        super().__init__(info, capabilities, text, options)
        self._loop = _StepLoop(stepper, f"framework-{info.backend}")
        # The thread does not refer to the engine, so this also runs when the engine is dropped, and at exit.
        weakref.finalize(self, self._loop.close)

    def start(self, generations: Sequence[Generation]) -> None:
        self._loop.add(generations)

    def stats(self) -> EngineStats:
        self._require_usable()
        return self._loop.call(lambda stepper: stepper.stats()).model_copy(update={"steps": self._loop.steps})

    def flush_cache(self) -> None:
        self._require_usable()
        self._loop.call(lambda stepper: stepper.flush_cache())

    def close(self) -> None:
        super().close()
        self._loop.close()
