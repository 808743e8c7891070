"""One step of the native engine: schedule, run the model and sample, then hand the tokens over.

A runner that runs ahead is given each step before the last one's tokens are read, so it never waits for Python.
Meanwhile each sequence ends in a placeholder for its unread token, which the runner fills in on its own side. A steered
sequence, whose next step depends on that token, waits for it instead.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from framework import EngineError, EngineStats, InvalidRequestError
from framework.backend import Generation, Token
from framework.decoding import Writer, wait_for_any
from framework_native.intake import Intake, Sequence
from framework_native.kernels.runner import ReadTokens, Runner, StepError
from framework_native.models.weights import Weights
from framework_native.scheduling.plan import placeholder
from framework_native.scheduling.scheduler import Scheduler, Step
from framework_native.speculation.speculator import Speculator


class _Taker(NamedTuple):
    """Who gets one draw's token."""

    writer: Writer
    choice: int
    sequence: Sequence | None  # None where the token is known to be the choice's last


class _Reader(NamedTuple):
    """Who gets the logprob of a token that was already known."""

    sequence: Sequence
    position: int


class _Outcome(NamedTuple):
    tokens: list[Token | None]  # of this step, or of the one before where the runner runs ahead
    failure: str | None


class NativeStepper:
    def __init__(
        self,
        scheduler: Scheduler[Writer],
        runner: Runner,
        intake: Intake,
        speculator: Speculator | None,
        weight_bytes: int,
        block_bytes: int,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.intake = intake
        self.speculator = speculator
        self._weight_bytes = weight_bytes
        self._block_bytes = block_bytes
        self._sequences: dict[Generation, list[Sequence]] = {}
        self._unread: ReadTokens = list
        self._takers: list[_Taker | _Reader | None] = []  # None where the choice had ended before its draw
        self._steering: dict[Sequence, None] = {}  # those whose writers are working out what follows

    def add(self, generation: Generation) -> None:
        try:
            sequence = self.intake.sequence(generation)
        except InvalidRequestError as error:  # its adapter was unloaded since it was checked
            generation.fail(error)
            return
        self._sequences[generation] = [sequence]
        if sequence not in self.intake.unseen:
            self.scheduler.add(sequence)

    def remove(self, generation: Generation) -> None:
        self.intake.adapters.release(generation)
        for sequence in self._sequences.pop(generation, ()):
            if sequence in self.intake.unseen:
                del self.intake.unseen[sequence]
            else:
                self._retire(sequence)

    def schedule(self) -> Step[Writer] | None:
        """An empty step only reads the tokens of the one before, or waits for an image or a slow grammar."""
        for digest in self.intake.adapters.take_unused():
            self.settle()
            self.runner.unload_adapter(digest)
        for sequence in self.intake.encoded(self.scheduler.waiting):
            self.scheduler.add(sequence)
        self._extend_steered()
        if self.speculator is not None:
            self.speculator.make_room()
        return self.scheduler.schedule() or (Step() if self._takers or self._steering or self.intake.unseen else None)

    def run(self, step: Step[Writer]) -> _Outcome:
        if not (step.sequences or self._takers):
            wait_for_any((sequence.owner for sequence in self._steering), self.intake.under_way())
        guessing = self.speculator.fill(step) if self.speculator is not None else ()
        draws = []
        for row, (sequence, position) in enumerate(step.read):
            # What follows a position is not known while it is only a guess.
            known = sequence.tokens[: position + 1] if sequence in guessing else sequence.tokens
            draws += sequence.owner.draws(row, known, position)
        read: ReadTokens = list
        failure = None
        try:
            if step.sequences:
                read = self.runner.start(step.plan, draws)
        except StepError as error:
            failure = str(error)
        if self.runner.runs_ahead:
            read, self._unread = self._unread, read
        return _Outcome(read(), failure)

    def finish(self, step: Step[Writer], outcome: _Outcome) -> None:
        if self.runner.runs_ahead:
            self._deliver(outcome.tokens)
        if outcome.failure is not None:
            for generation in dict.fromkeys(sequence.owner.generation for sequence in step.sequences):
                generation.fail(EngineError(outcome.failure))
                self.remove(generation)
            return
        tokens = self.speculator.verify(step, outcome.tokens) if self.speculator is not None else outcome.tokens
        self.scheduler.commit(step)
        for sequence, position in step.read:
            if position + 1 < len(sequence.tokens):
                self._takers.append(_Reader(sequence, position))
            else:
                self._await_tokens(sequence)
        if not self.runner.runs_ahead:
            self._deliver(tokens)

    def stats(self) -> EngineStats:
        pool = self.scheduler.pool
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + len(self.intake.unseen),
            used_blocks=pool.used,
            cached_blocks=pool.cached,
            total_blocks=pool.total,
            preemptions=self.scheduler.preemptions,
            weight_bytes=self._weight_bytes,
            kv_bytes=pool.touched * self._block_bytes,
            guessed_tokens=self.speculator.guessed if self.speculator else 0,
            accepted_tokens=self.speculator.accepted if self.speculator else 0,
        )

    def flush_cache(self) -> None:
        self.scheduler.pool.forget_all()
        if self.intake.encoder is not None:
            self.intake.encoder.forget()

    def update_weights(self, decoder: Weights, vision: Mapping[str, torch.Tensor]) -> None:
        """Writes nothing unless both parts pass their checks."""
        encoder = self.intake.encoder if vision else None
        if encoder is not None:
            encoder.tower.check(vision)
        if decoder.unread or encoder is None:
            self._weight_bytes += self.runner.update_weights(decoder)
        if encoder is not None:
            encoder.update(vision)

    def sleep(self) -> None:
        self.runner.sleep()
        if self.speculator is not None:
            self.speculator.guesser.sleep()

    def settle(self) -> None:
        read, self._unread = self._unread, list
        self._deliver(read())

    def interrupt(self) -> None:
        self.runner.interrupt()

    def close(self) -> None:
        self._unread = list
        if self.intake.encoder is not None:
            self.intake.encoder.close()
        self.runner.close()

    def _await_tokens(self, sequence: Sequence) -> None:
        """Notes who takes each of the sequence's draws, and forks it where there are several."""
        writer, generation = sequence.owner, sequence.owner.generation
        if not sequence.blocks:  # the token just read ended it
            self._takers += [None] * len(writer.indices)
            return
        generation.cached_tokens = sequence.cached_tokens or 0
        is_last = len(sequence.tokens) + 1 == writer.rules.prompt_length + generation.request.max_tokens
        heirs: list[Sequence | None] = [sequence]
        if is_last:
            heirs = [None] * len(writer.indices)
            self._drop(sequence)
        elif len(writer.indices) > 1:
            # Each goes right behind its parent.
            forks = [self.scheduler.fork(sequence, writer.fork(index)) for index in reversed(writer.indices)]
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

    def _end(self, writer: Writer, sequence: Sequence | None) -> None:
        if writer.generation.done:
            self.remove(writer.generation)
        elif sequence is not None:
            self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        siblings = self._sequences.get(sequence.owner.generation, [])
        if sequence in siblings:
            siblings.remove(sequence)
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self._steering.pop(sequence, None)
        self.scheduler.remove(sequence)
        if self.speculator is not None:
            self.speculator.guesser.forget(sequence)
