"""The base of backends that run a model step by step."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from framework.contract.capabilities import Capabilities
from framework.contract.options import EngineOptions
from framework.contract.reports import EngineInfo, EngineStats
from framework.pipeline.output.generation import Generation
from framework.pipeline.prepare.preparer import ModelText, PreparedRequest
from framework.runtime.changes import ModelState
from framework.runtime.engine import InferEngine
from framework.runtime.handle import InferHandle
from framework.runtime.step_loop import StepLoop, Stepper

Result = TypeVar("Result")


class SteppingEngine(InferEngine):
    """If the stepper raises, every caller gets the cause at once, and so does every later call."""

    def __init__(
        self, stepper: Stepper, info: EngineInfo, capabilities: Capabilities, text: ModelText, options: EngineOptions
    ) -> None:
        super().__init__(info, capabilities, text, options)
        self._state = ModelState()
        self._loop = StepLoop(stepper, f"framework-{info.backend}", self._state.admits)
        # The thread does not refer to the engine, so this also runs when the engine is dropped, and at exit.
        weakref.finalize(self, self._loop.close)

    def start(self, generations: Sequence[Generation]) -> None:
        self._loop.add(generations)

    def stats(self) -> EngineStats:
        self.require_usable()
        return self._loop.stats()

    def flush_cache(self) -> None:
        self.require_usable()
        self._loop.refuse_own_thread()
        self._loop.call(lambda stepper: stepper.flush_cache())

    @property
    def weight_version(self) -> int:
        return self._state.weight_version

    def between_steps(self, run: Callable[[], Result], finish: Callable[[Result], object]) -> None:
        """For backends: calls `run` on the engine's thread, then `finish` under its lock. Later requests wait."""
        self._change(run, finish, drains=False)

    def replace_weights(self, write: Callable[[], object]) -> int:
        """For backends: `update_weights`, given what writes them. If that raises InferError, it wrote nothing."""

        def finish(_: object) -> int:
            self._loop.call(lambda stepper: stepper.flush_cache())
            self._state.weight_version += 1
            return self._state.weight_version

        return self._change(write, finish, drains=True)

    def set_asleep(
        self, is_asleep: bool, move_memory: Callable[[], object], finish: Callable[[], object] = lambda: None
    ) -> None:
        """For backends: `sleep` or `wake`, given what moves the memory. `finish` follows, under the engine's lock."""

        def settle(_: object) -> None:
            finish()
            self._state.is_asleep = is_asleep

        self._change(move_memory, settle, drains=is_asleep)

    def close(self) -> None:
        super().close()
        self._loop.close()

    def _change(self, run: Callable[[], Any], finish: Callable[[Any], Result], drains: bool) -> Result:
        self.require_usable()
        self._loop.refuse_own_thread()
        with self._searches.paused():
            return self._loop.change(run, finish, drains)

    def _launch(self, requests: Sequence[PreparedRequest]) -> list[InferHandle]:
        self._loop.refuse_own_thread()
        return super()._launch(requests)
