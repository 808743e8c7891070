"""Gives each task to the engine or model that has its role."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from framework import InferEngine, InvalidRequestError
from framework.backend import unknown_name
from framework_scaffolding.record import Step
from framework_scaffolding.reward import RewardModel
from framework_scaffolding.sampling import generate
from framework_scaffolding.tasks import Call, Detokenize, Generate, Likelihood, Reward

CALL_THREADS = 32


class Workers:
    def __init__(self, by_role: Mapping[str, Any]) -> None:
        self._by_role = by_role
        self._calls = ThreadPoolExecutor(CALL_THREADS, "framework-call")

    async def close(self) -> None:
        self._calls.shutdown(wait=False, cancel_futures=True)

    async def perform(self, step: Step) -> None:
        """Fills in the step's result and its counts."""
        match task := step.task:
            case Generate():
                await generate(self.engine(task.role), task, step)
            case Likelihood():
                await self._score(task, step)
            case Reward():
                await self._reward(task, step)
            case Call():
                step.result = await _call(self._calls, task.function, *task.arguments, **task.keywords)
            case Detokenize():
                step.result = self.engine(task.role).detokenize(task.token_ids, skip_special_tokens=True)

    async def _score(self, task: Likelihood, step: Step) -> None:
        engine = self.engine(task.role)
        (step.result,) = await engine.score_async([(task.context, task.continuation)])
        context = task.context.tolist() if hasattr(task.context, "tolist") else task.context
        is_ids = isinstance(context, list | tuple) and all(isinstance(each, int) for each in context)
        step.prompt_tokens = len(context if is_ids else engine.tokenize(context)) + len(step.result.tokens)
        step.weight_version = step.result.weight_version

    async def _reward(self, task: Reward, step: Step) -> None:
        worker = self._worker(task.role)
        if isinstance(worker, RewardModel):
            step.result, step.prompt_tokens = await worker.measure_async(task.request, task.text)
        elif callable(worker):
            step.result = await _call(self._calls, worker, task.request, task.text)
        else:
            raise InvalidRequestError(
                f"the {task.role} worker must be a RewardModel or a function; an engine can judge"
            )

    def _worker(self, role: str) -> Any:
        if role not in self._by_role:
            raise InvalidRequestError(unknown_name("role", role, self._by_role))
        return self._by_role[role]

    def engine(self, role: str) -> InferEngine:
        if not isinstance(engine := self._worker(role), InferEngine):
            raise InvalidRequestError(f"the {role} worker must be an engine, not {type(engine).__name__}")
        return engine


async def _call(threads: ThreadPoolExecutor, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **keywords)

    def call() -> Any:
        with contextlib.suppress(StopIteration):  # a future cannot carry it, and its waiter would hang
            return function(*arguments, **keywords)
        raise RuntimeError("the function raised StopIteration")

    result = await asyncio.get_running_loop().run_in_executor(threads, call)
    return await result if inspect.isawaitable(result) else result
