"""One step of the native engine: schedule, run the model and sample, then hand the tokens over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from framework import EngineStats
from framework.backend import Generation, Token
from framework.sampling import SamplingRules, no_token_error
from framework_native.kernels.interface import LOGIT_ROWS, Runner
from framework_native.scheduling.scheduler import Scheduler, Step
from framework_native.scheduling.sequence import TokenSequence


@dataclass(frozen=True, slots=True)
class Choices:
    """Whom a sequence writes for. It stands for all of a request's choices until the prompt is done, then forks."""

    generation: Generation
    rules: SamplingRules
    indices: Sequence[int]


_Sequence: TypeAlias = TokenSequence[Choices]


class NativeStepper:
    def __init__(self, scheduler: Scheduler[Choices], runner: Runner, weight_bytes: int, block_bytes: int) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._weight_bytes = weight_bytes
        self._block_bytes = block_bytes
        self._sequences: dict[Generation, list[_Sequence]] = {}

    def add(self, generation: Generation) -> None:
        request = generation.request
        choices = Choices(generation, SamplingRules.of(request), range(request.config.n))
        sequence = TokenSequence(choices, list(request.prompt_token_ids))
        self._sequences[generation] = [sequence]
        self._scheduler.add(sequence)

    def remove(self, generation: Generation) -> None:
        for sequence in self._sequences.pop(generation, ()):
            self._scheduler.remove(sequence)

    def schedule(self) -> Step[Choices] | None:
        return self._scheduler.schedule()

    def run(self, step: Step[Choices]) -> list[Token | None]:
        """A token for each choice of each sampled sequence."""
        self._runner.forward(step.plan)
        tokens: list[Token | None] = []
        for first in range(0, len(step.sampled), LOGIT_ROWS):
            sequences = step.sampled[first : first + LOGIT_ROWS]
            self._runner.compute_logits(range(first, first + len(sequences)))
            tokens += self._runner.sample(
                [
                    sequence.owner.rules.draw(row, index, sequence.tokens)
                    for row, sequence in enumerate(sequences)
                    for index in sequence.owner.indices
                ]
            )
        return tokens

    def finish(self, step: Step[Choices], tokens: list[Token | None]) -> None:
        self._scheduler.commit(step)
        remaining = iter(tokens)
        for sequence in step.sampled:
            self._advance(sequence, [next(remaining) for _ in sequence.owner.indices])
        for sequence in step.sampled:
            if sequence.owner.generation.done:
                self.remove(sequence.owner.generation)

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

    def _advance(self, sequence: _Sequence, tokens: list[Token | None]) -> None:
        choices, generation = sequence.owner, sequence.owner.generation
        generation.cached_tokens = sequence.cached_tokens or 0
        going_on: list[tuple[int, int]] = []
        for index, token in zip(choices.indices, tokens, strict=True):
            if token is None:
                generation.fail(no_token_error())
            elif generation.emit(index, token):
                going_on.append((index, token.id))

        if going_on and len(choices.indices) == 1:
            sequence.tokens.append(going_on[0][1])
            return
        for index, token_id in reversed(going_on):  # each fork goes right behind its parent
            child = self._scheduler.fork(sequence, Choices(generation, choices.rules, [index]))
            child.tokens.append(token_id)
            self._sequences[generation].append(child)
        self._sequences[generation].remove(sequence)
        self._scheduler.remove(sequence)
