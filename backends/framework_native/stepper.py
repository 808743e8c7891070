"""One step of the native engine: schedule, run the model and sample, then hand the tokens over.

A runner that runs ahead is given each step before the last one's tokens are read, so it never waits for Python.
Meanwhile each sequence ends in a placeholder for its unread token, which the runner fills in on its own side. A steered
sequence, whose next step depends on that token, waits for it instead.
"""

from array import array
from typing import NamedTuple, TypeAlias

from framework import EngineError, EngineStats
from framework.backend import Generation, Token
from framework.decoding import Writer, wait_for_any
from framework_native.kernels.interface import ReadTokens, Runner, StepError
from framework_native.scheduling.plan import placeholder
from framework_native.scheduling.scheduler import Scheduler, Step
from framework_native.scheduling.sequence import TokenSequence

_Sequence: TypeAlias = TokenSequence[Writer]


class _Taker(NamedTuple):
    """Who gets one draw's token."""

    writer: Writer
    choice: int
    sequence: _Sequence | None  # None where the token is known to be the choice's last


class _Reader(NamedTuple):
    """Who gets the logprob of a token that was already known."""

    sequence: _Sequence
    position: int


class _Outcome(NamedTuple):
    tokens: list[Token | None]  # of this step, or of the one before where the runner runs ahead
    failure: str | None


class NativeStepper:
    def __init__(
        self,
        scheduler: Scheduler[Writer],
        runner: Runner,
        weight_bytes: int,
        block_bytes: int,
        jump_forward: bool = True,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._weight_bytes = weight_bytes
        self._block_bytes = block_bytes
        self._sequences: dict[Generation, list[_Sequence]] = {}
        self._unread: ReadTokens = list
        self._takers: list[_Taker | _Reader | None] = []  # None where the choice had ended before its draw
        self._steering: dict[_Sequence, None] = {}  # those whose writers are working out what follows
        self._jump_forward = jump_forward

    def add(self, generation: Generation) -> None:
        request = generation.request
        writer = Writer(generation, range(request.config.n), self._jump_forward)
        # An array, so that a penalty's history reaches a GPU without a conversion for each token.
        sequence = TokenSequence(writer, array("i", request.prompt_token_ids), writer.first_wanted)
        self._sequences[generation] = [sequence]
        self._scheduler.add(sequence)

    def remove(self, generation: Generation) -> None:
        for sequence in self._sequences.pop(generation, ()):
            self._steering.pop(sequence, None)
            self._scheduler.remove(sequence)

    def schedule(self) -> Step[Writer] | None:
        """An empty step only reads the tokens of the one before, or waits for a slow grammar."""
        self._extend_steered()
        return self._scheduler.schedule() or (Step() if self._takers or self._steering else None)

    def run(self, step: Step[Writer]) -> _Outcome:
        if not (step.sequences or self._takers):
            wait_for_any(sequence.owner for sequence in self._steering)
        draws = [
            draw
            for row, (sequence, position) in enumerate(step.read)
            for draw in sequence.owner.draws(row, sequence.tokens, position)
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

    def finish(self, step: Step[Writer], outcome: _Outcome) -> None:
        if self._runner.runs_ahead:
            self._deliver(outcome.tokens)
        if outcome.failure is not None:
            for generation in dict.fromkeys(sequence.owner.generation for sequence in step.sequences):
                generation.fail(EngineError(outcome.failure))
                self.remove(generation)
            return
        self._scheduler.commit(step)
        for sequence, position in step.read:
            if position + 1 < len(sequence.tokens):
                self._takers.append(_Reader(sequence, position))
            else:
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
        writer, generation = sequence.owner, sequence.owner.generation
        if not sequence.blocks:  # the token just read ended it
            self._takers += [None] * len(writer.indices)
            return
        generation.cached_tokens = sequence.cached_tokens or 0
        is_last = len(sequence.tokens) + 1 == writer.rules.prompt_length + generation.request.max_tokens
        heirs: list[_Sequence | None] = [sequence]
        if is_last:
            heirs = [None] * len(writer.indices)
            self._drop(sequence)
        elif len(writer.indices) > 1:
            # Each goes right behind its parent.
            forks = [self._scheduler.fork(sequence, writer.fork(index)) for index in reversed(writer.indices)]
            self._sequences[generation] += forks
            heirs = [*reversed(forks)]
            self._drop(sequence)
        for index, heir in zip(writer.indices, heirs, strict=True):
            if heir is not None and not writer.is_steered:
                heir.tokens.append(placeholder(len(self._takers)))
            self._takers.append(_Taker(writer if heir is None else heir.owner, index, heir))

    def _deliver(self, tokens: list[Token | None]) -> None:
        takers, self._takers = self._takers, []
        for taker, token in zip(takers, tokens, strict=True):
            if isinstance(taker, _Reader):
                if not taker.sequence.owner.note(taker.position, token):
                    self._end(taker.sequence.owner, taker.sequence)
            elif taker is not None:
                writer, index, sequence = taker
                if not writer.take(index, token) or token is None or sequence is None:
                    self._end(writer, sequence)
                elif writer.is_steered:
                    self._steering[sequence] = None
                else:
                    sequence.tokens[-1] = token.id

    def _extend_steered(self) -> None:
        for sequence in [sequence for sequence in self._steering if sequence.owner.is_ready]:
            self._steering.pop(sequence, None)
            if (sequel := sequence.owner.sequel()) is None:
                self._end(sequence.owner, sequence)
            else:
                sequence.tokens.extend(sequel.tokens)
                sequence.wanted_from = len(sequence.tokens) - sequel.unread

    def _end(self, writer: Writer, sequence: _Sequence | None) -> None:
        if writer.generation.done:
            self.remove(writer.generation)
        elif sequence is not None:
            self._drop(sequence)

    def _drop(self, sequence: _Sequence) -> None:
        siblings = self._sequences.get(sequence.owner.generation, [])
        if sequence in siblings:
            siblings.remove(sequence)
            self._scheduler.remove(sequence)
