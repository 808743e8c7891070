"""The base of backends that run a model step by step."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from framework.contract.capabilities import Capabilities
from framework.contract.errors import UnsupportedError
from framework.contract.options import EngineOptions
from framework.contract.reports import EngineInfo, EngineStats
from framework.pipeline.output.generation import Generation
from framework.pipeline.prepare.preparer import ModelText, PreparedRequest
from framework.runtime.changes import ModelState, PauseMode, RunningRequests, WaitsFor, check_change
from framework.runtime.engine import InferEngine
from framework.runtime.handle import InferHandle
from framework.runtime.step_loop import StepLoop, Stepper

Result = TypeVar("Result")


def _is_unfinished(generation: Generation) -> bool:
    return True  # until the loop has forgotten it, and its blocks are free


def _is_scoring(generation: Generation) -> bool:
    """Nor have pooled rows and activations a version for each token."""
    return generation.is_scoring or bool(generation.request.pooling or generation.activations)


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

    @property
    def is_paused(self) -> bool:
        return self._loop.is_paused

    @property
    def is_sleeping(self) -> bool:
        return self._state.is_asleep

    def pause(self, mode: PauseMode = "keep") -> None:
        check_change(mode=mode)

        def finish(_: object) -> None:
            if mode == "abort":
                self._loop.abort()
            self._loop.pause()

        if mode == "abort":
            self._searches.abort()
        self._change(lambda: None, finish, {"keep": _is_scoring, "wait": _is_unfinished, "abort": None}[mode])

    def resume(self) -> None:
        self._change(lambda: None, lambda _: self._loop.resume(), None)

    def between_steps(self, run: Callable[[], Result], finish: Callable[[Result], object]) -> None:
        """For backends: calls `run` on the engine's thread, then `finish` under its lock. Later requests wait."""
        self._change(run, finish, None)

    def replace_weights(self, write: Callable[[], object], running: RunningRequests = "finish") -> int:
        """For backends: `update_weights`, given what writes them. If that raises InferError, it wrote nothing."""
        check_change(running=running)
        if running != "finish" and not self._loop.call(lambda stepper: hasattr(stepper, "carry_over")):
            raise UnsupportedError(f"the {self.info.backend} backend cannot update its weights under running requests")

        def keeps_cache(generation: Generation) -> bool:
            """One with no token yet starts again, so that it is wholly of the new version."""
            return running == "keep" and generation.has_tokens

        def carry_over(stepper: Any) -> None:
            if running != "finish":
                stepper.carry_over(keeps_cache)
            stepper.flush_cache()

        def finish(_: object) -> int:
            self._loop.call(carry_over)
            self._state.weight_version += 1
            for generation in self._loop.live:
                generation.note_update(self._state.weight_version)
            return self._state.weight_version

        return self._change(write, finish, _is_unfinished if running == "finish" else _is_scoring)

    def set_asleep(
        self, is_asleep: bool, move_memory: Callable[[], object], finish: Callable[[], object] = lambda: None
    ) -> None:
        """For backends: `sleep` or `wake`, given what moves the memory. `finish` follows, under the engine's lock."""

        def settle(_: object) -> None:
            finish()
            self._state.is_asleep = is_asleep

        self._change(move_memory, settle, _is_unfinished if is_asleep else None)

    def close(self) -> None:
        super().close()
        self._loop.close()

    def _change(self, run: Callable[[], Any], finish: Callable[[Any], Result], waits_for: WaitsFor) -> Result:
        self.require_usable()
        self._loop.refuse_own_thread()
        with self._searches.paused(lambda: not self.is_paused):
            return self._loop.change(run, finish, waits_for)

    def _launch(self, requests: Sequence[PreparedRequest]) -> list[InferHandle]:
        self._loop.refuse_own_thread()
        return super()._launch(requests)
