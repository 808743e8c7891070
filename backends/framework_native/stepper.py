"""One step of the native engine: schedule, run the model and sample, then hand the tokens over.

A runner that runs ahead is given each step before the last one's tokens are read, so it never waits for Python.
Meanwhile each sequence ends in a placeholder for its unread token, which the runner fills in on its own side.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from framework import EngineError, EngineStats
from framework.backend import Generation, Token
from framework.sampling import SamplingRules, no_token_error
from framework_native.kernels.interface import ReadTokens, Runner, StepError
from framework_native.scheduling.plan import placeholder
from framework_native.scheduling.scheduler import Scheduler, Step
from framework_native.scheduling.sequence import TokenSequence


@dataclass(frozen=True, slots=True)
class Choices:
    """Whom a sequence writes for. It stands for all of a request's choices until the prompt is done, then forks."""

    generation: Generation
    rules: SamplingRules
    indices: Sequence[int]


_Sequence: TypeAlias = TokenSequence[Choices]


class _Taker(NamedTuple):
    """Who gets one draw's token."""

    generation: Generation
    choice: int
    sequence: _Sequence | None  # None where the token is known to be the choice's last


class _Outcome(NamedTuple):
    tokens: list[Token | None]  # of this step, or of the one before where the runner runs ahead
    failure: str | None


class NativeStepper:
    def __init__(self, scheduler: Scheduler[Choices], runner: Runner, weight_bytes: int, block_bytes: int) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._weight_bytes = weight_bytes
        self._block_bytes = block_bytes
        self._sequences: dict[Generation, list[_Sequence]] = {}
        self._unread: ReadTokens = list
        self._takers: list[_Taker | None] = []  # None where the choice had ended before its draw

    def add(self, generation: Generation) -> None:
        request = generation.request
        choices = Choices(generation, SamplingRules.of(request), range(request.config.n))
        # An array, so that a penalty's history reaches a GPU without a conversion for each token.
        sequence = TokenSequence(choices, array("i", request.prompt_token_ids))
        self._sequences[generation] = [sequence]
        self._scheduler.add(sequence)

    def remove(self, generation: Generation) -> None:
        for sequence in self._sequences.pop(generation, ()):
            self._scheduler.remove(sequence)

    def schedule(self) -> Step[Choices] | None:
        """An empty step only reads the tokens of the one before."""
        return self._scheduler.schedule() or (Step() if self._takers else None)

    def run(self, step: Step[Choices]) -> _Outcome:
        draws = [
            sequence.owner.rules.draw(row, index, sequence.tokens)
            for row, sequence in enumerate(step.sampled)
            for index in sequence.owner.indices
        ]
        read: ReadTokens = list
        failure = None
        try:
            if step.sequences:
                read = self._runner.start(step.plan, draws)
        except StepError as error:
            failure = str(error)
        if self._runner.runs_ahead:
            read, self._unread = self._unread, read
        return _Outcome(read(), failure)

    def finish(self, step: Step[Choices], outcome: _Outcome) -> None:
        if self._runner.runs_ahead:
            self._deliver(outcome.tokens)
        if outcome.failure is not None:
            for generation in dict.fromkeys(sequence.owner.generation for sequence in step.sequences):
                generation.fail(EngineError(outcome.failure))
                self.remove(generation)
            return
        self._scheduler.commit(step)
        for sequence in step.sampled:
            self._await_tokens(sequence)
        if not self._runner.runs_ahead:
            self._deliver(outcome.tokens)

    def stats(self) -> EngineStats:
        pool = self._scheduler.pool
        return EngineStats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            used_blocks=pool.used,
            cached_blocks=pool.cached,
            total_blocks=pool.total,
            preemptions=self._scheduler.preemptions,
            weight_bytes=self._weight_bytes,
            kv_bytes=pool.touched * self._block_bytes,
        )

    def flush_cache(self) -> None:
        self._scheduler.pool.forget_all()

    def interrupt(self) -> None:
        self._runner.interrupt()

    def close(self) -> None:
        self._unread = list
        self._runner.close()

    def _await_tokens(self, sequence: _Sequence) -> None:
        """Notes who takes each of the sequence's draws, and forks it where there are several."""
        choices, generation = sequence.owner, sequence.owner.generation
        if not sequence.blocks:  # the token just read ended it
            self._takers += [None] * len(choices.indices)
            return
        generation.cached_tokens = sequence.cached_tokens or 0
        is_last = len(sequence.tokens) + 1 == choices.rules.prompt_length + generation.request.max_tokens
        heirs: list[_Sequence | None] = [sequence]
        if is_last:
            heirs = [None] * len(choices.indices)
            self._drop(sequence)
        elif len(choices.indices) > 1:
            forks = [  # each goes right behind its parent
                self._scheduler.fork(sequence, Choices(generation, choices.rules, [index]))
                for index in reversed(choices.indices)
            ]
            self._sequences[generation] += forks
            heirs = [*reversed(forks)]
            self._drop(sequence)
        for index, heir in zip(choices.indices, heirs, strict=True):
            if heir is not None:
                heir.tokens.append(placeholder(len(self._takers)))
            self._takers.append(_Taker(generation, index, heir))

    def _deliver(self, tokens: list[Token | None]) -> None:
        takers, self._takers = self._takers, []
        for taker, token in zip(takers, tokens, strict=True):
            if taker is None:
                continue
            generation, index, sequence = taker
            if token is None:
                generation.fail(no_token_error())
            elif generation.emit(index, token) and sequence is not None:
                sequence.tokens[-1] = token.id
            elif sequence is not None:
                self._drop(sequence)
            if generation.done:
                self.remove(generation)

    def _drop(self, sequence: _Sequence) -> None:
        siblings = self._sequences.get(sequence.owner.generation, [])
        if sequence in siblings:
            siblings.remove(sequence)
            self._scheduler.remove(sequence)
