"""Drives one controller, and those it yields, to an answer."""

import asyncio
import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

from framework import InvalidRequestError
from framework_scaffolding.controller import Process
from framework_scaffolding.record import Record, Step
from framework_scaffolding.seeds import derive_seed
from framework_scaffolding.tasks import Generate, Task
from framework_scaffolding.workers import Workers

MAX_DEPTH = 64


class Run:
    def __init__(self, workers: Workers, record: Record, seed: int | None) -> None:
        """With no seed, as on a server that takes none, tasks get none."""
        self._workers = workers
        self._record = record
        self._seed = seed

    async def perform(self, item: Task | Process[Any], path: tuple[int, ...]) -> Any:
        try:
            return await (self._step(item, path) if isinstance(item, Task) else self._drive(item, path))
        except (SystemExit, KeyboardInterrupt) as error:  # asyncio would let these end the loop
            raise RuntimeError(f"it raised {error!r}") from error

    async def _drive(self, process: Process[Any], path: tuple[int, ...]) -> Any:
        """A failure is raised inside the controller, at its `yield`."""
        if len(path) > MAX_DEPTH:
            raise InvalidRequestError(f"controllers nest more than {MAX_DEPTH} deep")
        count, answer, failure = 0, None, None
        with contextlib.closing(process):
            while True:
                try:
                    wanted = process.send(answer) if failure is None else process.throw(failure)
                except StopIteration as end:
                    return end.value
                several = isinstance(wanted, list | tuple)
                items = wanted if several else [wanted]
                try:
                    results = await self._together(items, path, count)
                    answer, failure = results if several else results[0], None
                except Exception as error:
                    failure = error
                count += len(items)

    async def _together(self, items: Sequence[Any], path: tuple[int, ...], first: int) -> list[Any]:
        """The first to fail cancels the others."""
        for item in items:
            if not (inspect.isgenerator(item) or isinstance(item, Task)):
                raise InvalidRequestError(
                    f"a controller yields tasks or calls such as other(request, config), not {item!r:.60}"
                )
        if not items:
            await asyncio.sleep(0)  # or a controller that yields nothing for ever could not be cancelled
        running = [asyncio.create_task(self.perform(item, (*path, at))) for at, item in enumerate(items, first)]
        try:
            return await asyncio.gather(*running)
        except BaseException:
            for each in running:
                each.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            raise

    async def _step(self, task: Task, path: tuple[int, ...]) -> Any:
        step = Step(path=path, task=self._seeded(task, path), started=self._record.now())
        try:
            await self._workers.perform(step)
        except Exception as error:
            step.error = error
        step.seconds = self._record.now() - step.started
        self._record.add(step)
        if step.error is not None:
            raise step.error
        return step.result

    def _seeded(self, task: Task, path: tuple[int, ...]) -> Task:
        if not isinstance(task, Generate) or self._seed is None:
            return task
        if task.config.seed is not None or task.config.temperature == 0:
            return task
        return Generate(task.request, task.config, role=task.role, until=task.until, seed=derive_seed(self._seed, path))
