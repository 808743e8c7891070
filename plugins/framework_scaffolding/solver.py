"""Answers each choice of a request with one run of the controller."""

import asyncio
import functools
from collections.abc import Generator

from framework import ChatCompletionResponseChoice, InferError, InvalidRequestError, RequestConfig, ResultTimeoutError
from framework.backend import Generation, PreparedRequest, Token, engine_error
from framework_scaffolding.controller import ControllerLike, Plain, Process
from framework_scaffolding.record import Record
from framework_scaffolding.run import Run
from framework_scaffolding.specs import name_of
from framework_scaffolding.tasks import GENERATION, Output, as_output
from framework_scaffolding.workers import Workers


class Solver:
    """The engine's worker. It does not refer to the engine, so that dropping the engine closes it."""

    def __init__(self, controller: ControllerLike, workers: Workers, limit: int, timeout: float | None) -> None:
        self.running = 0
        self._records: dict[Generation, Record] = {}
        self._controller = controller
        self._workers = workers
        self._slots = asyncio.Semaphore(limit)
        self._timeout = timeout

    def expect(self, generation: Generation) -> Record:
        record = self._records[generation] = Record()
        generation.watch(functools.partial(self._records.pop, generation))
        return record

    async def generate(self, generation: Generation, index: int) -> None:
        if (record := self._records.get(generation)) is None:  # it was cancelled
            return
        async with self._slots:
            self.running += 1
            try:
                output = await self._solve(generation, index, record)
            finally:
                self.running -= 1
        _deliver(generation, index, output, record)

    async def flush_cache(self) -> None:
        """It has none of its own."""

    async def _solve(self, generation: Generation, index: int, record: Record) -> Output:
        request, name = generation.request, name_of(self._controller)
        run = Run(self._workers, record, request.config.seed)
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                if index == 0 and request.config.prompt_logprobs is not None:
                    await self._score_prompt(generation)
                return as_output(await run.perform(self._begin(request), (index,)))
        except InferError:
            raise
        except Exception as error:
            if deadline.expired():
                raise ResultTimeoutError(f"{name} took over {self._timeout} s, and was stopped") from None
            role = next((step.task.role for step in record.trace() if step.error is error), None)
            what = f"a {role} task of {name} failed" if role else f"the controller {name} failed"
            raise engine_error(what, error) from error

    def _begin(self, request: PreparedRequest) -> Process[Output | str]:
        one_answer = {"n": 1, "seed": None, "prompt_logprobs": None, "prompt_logprobs_start": 0}
        controller = Plain() if request.config.max_tokens == 0 else self._controller  # there is nothing to choose
        process = controller(request.source.model_copy(deep=True), request.config.model_copy(update=one_answer))
        if not isinstance(process, Generator):
            raise InvalidRequestError(f"{name_of(self._controller)} is not a controller: it never yields")
        return process

    async def _score_prompt(self, generation: Generation) -> None:
        request = generation.request
        asked = request.config.model_dump(include={"prompt_logprobs", "prompt_logprobs_start", "logprobs_mode"})
        config = RequestConfig(**asked, max_tokens=0, temperature=request.config.temperature)
        response = await self._workers.engine(GENERATION).infer_async(request.source, config)
        generation.score_prompt(
            [
                Token(entry.token_id, entry.logprob, top, rank=entry.rank)
                for entry in filter(None, response.prompt_logprobs)
                for top in [[(each.token_id, each.logprob) for each in entry.top_logprobs]]
            ]
        )


def _deliver(generation: Generation, index: int, output: Output, record: Record) -> None:
    steps = record.trace()
    record.outputs[index] = output.model_copy(update={"index": index})
    generation.prompt_tokens = sum(step.prompt_tokens for step in steps)
    generation.cached_tokens = sum(step.cached_tokens for step in steps)
    generation.inexact = sorted({*generation.inexact, *(name for step in steps for name in step.inexact)})
    versions = {step.weight_version for step in steps if step.task.role == GENERATION} - {None}
    generation.weight_version = versions.pop() if len(versions) == 1 else None
    spent = sum(step.completion_tokens for step in steps if step.path[0] == index)
    generation.adopt(index, _as_asked(output, generation.request.config), spent)


def _as_asked(output: Output, config: RequestConfig) -> ChatCompletionResponseChoice:
    """Without the logprobs that only the controller wanted."""
    fields = {name: value for name, value in output if name not in ("prompt_token_ids", "cancelled")}
    if not (config.logprobs and output.logprobs):
        return ChatCompletionResponseChoice.model_validate(fields | {"logprobs": None})
    content = [
        entry.model_copy(update={"top_logprobs": entry.top_logprobs[: config.top_logprobs or 0]})
        for entry in output.logprobs.content
    ]
    return ChatCompletionResponseChoice.model_validate(fields | {"logprobs": {"content": content}})
