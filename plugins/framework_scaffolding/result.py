"""The caller's side of one problem."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from pydantic import Field

from framework import ChatCompletionResponse, InferEngine, InferHandle
from framework.backend import Generation
from framework_scaffolding.record import Record, Step
from framework_scaffolding.tasks import Output


class ScaffoldingResponse(ChatCompletionResponse):
    outputs: list[Output] = Field(exclude=True, repr=False)
    task_collections: dict[str, Any] = Field(exclude=True, repr=False)


class ControllerHandle(InferHandle):
    """The framework's handle, with the controller's outputs and its account of the run."""

    def __init__(self, generation: Generation, engine: InferEngine, record: Record) -> None:
        super().__init__(generation, engine)
        self.parts = generation, engine, record
        self._record = record
        self._accounted: ScaffoldingResponse | None = None

    @property
    def outputs(self) -> list[Output]:
        """Empty until it has finished. If it failed, this raises."""
        return self.result().outputs if self.finished else []

    @property
    def task_collections(self) -> dict[str, Any]:
        """`tokens`, `timings` and `trace`, so far. They can be read after a failure too."""
        return self._record.collections()

    def result(self, timeout: float | None = None) -> ScaffoldingResponse:
        return self._with_account(super().result(timeout))

    async def aresult(self, timeout: float | None = None) -> ScaffoldingResponse:
        return self._with_account(await super().aresult(timeout))

    def __await__(self) -> Generator[Any, None, ScaffoldingResponse]:
        return self.aresult().__await__()

    def _with_account(self, response: ChatCompletionResponse) -> ScaffoldingResponse:
        if self._accounted is None:
            outputs = [self._record.outputs[choice.index] for choice in response.choices]
            self._accounted = ScaffoldingResponse(
                **dict(response), outputs=outputs, task_collections=self.task_collections
            )
        return self._accounted


class ScaffoldingResult(ControllerHandle):
    """Iterating it gives each step as it ends, where the handle of `submit` gives chunks."""

    def __init__(self, handle: ControllerHandle) -> None:
        super().__init__(*handle.parts)
        self._original = handle  # dropping it would cancel the work

    def __iter__(self) -> Iterator[Step]:  # type: ignore[override]
        steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        with self._following(steps.put):
            while (step := steps.get()) is not None:
                yield step

    async def __aiter__(self) -> AsyncIterator[Step]:  # type: ignore[override]
        loop = asyncio.get_running_loop()
        steps: asyncio.Queue[Step | None] = asyncio.Queue()

        def put(step: Step | None) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(steps.put_nowait, step)

        with self._following(put):
            while (step := await steps.get()) is not None:
                yield step

    @contextlib.contextmanager
    def _following(self, put: Callable[[Step | None], object]) -> Iterator[None]:
        """As with any stream, leaving early cancels the work, and a failure is raised at the end."""
        self._record.listen(put)
        self.when_finished(functools.partial(put, None))
        try:
            yield
        finally:
            self.cancel()
        self.result()
