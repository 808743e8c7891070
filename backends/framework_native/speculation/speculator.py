"""Adds guesses to a step, and afterwards rewrites the step as if only the right ones had been there."""

from array import array
from collections.abc import Container, Mapping
from typing import Protocol

from framework.backend import Token
from framework.decoding import Writer
from framework_native.intake import Sequence
from framework_native.scheduling.scheduler import Scheduler, Step

# A step's fixed cost, which is reading the weights, in rows. It is 7 to 20 on the CPUs measured; the low end is safe.
_FIXED_ROWS = 6
_MOST_SEQUENCES = 16
_MOST_GUESSES = 35


class Guesser(Protocol):
    def count(self, sequence: Sequence, most: int, least_chance: float) -> int:
        """How many tokens to guess, such that all of them are right with at least this chance. It must be quick."""

    def guess(self, counts: Mapping[Sequence, int]) -> list[list[int]]:
        """The guesses of each, whose tokens already end in that many blanks."""

    def forget(self, sequence: Sequence) -> None: ...

    def sleep(self) -> None: ...


class Speculator:
    def __init__(self, scheduler: Scheduler[Writer], guesser: Guesser) -> None:
        self.counts: dict[Sequence, int] = {}  # how many guesses each sequence of this step ends in
        self.guessed = self.accepted = 0
        self.guesser = guesser
        self._scheduler = scheduler

    def make_room(self) -> None:
        """Before scheduling. Guesses take only what a step of plain decoding leaves, so they displace nothing."""
        running, self.counts = self._scheduler.running, {}
        if len(running) > _MOST_SEQUENCES or not (spare := self._scheduler.spare_rows()):
            return
        # A guess costs one row, and if it is right saves its sequence's share of a step.
        least_chance = len(running) / (len(running) + _FIXED_ROWS)
        for sequence in running:
            writer = sequence.owner
            written = len(sequence.tokens) - writer.rules.prompt_length
            most = min(spare, _MOST_GUESSES, writer.generation.request.max_tokens - written - 1)
            if (
                written
                and most > 0
                and not writer.is_steered
                and (count := self.guesser.count(sequence, most, least_chance))
            ):
                self.counts[sequence] = count
                sequence.tokens.extend([-1] * count)
                spare -= count

    def fill(self, step: Step[Writer]) -> Container[Sequence]:
        """As the step runs, since a draft model takes its time. Returns those that end in guesses."""
        if not self.counts:
            return ()
        guesses = dict(zip(self.counts, self.guesser.guess(self.counts), strict=True))
        for index, sequence in enumerate(step.sequences):
            if own := guesses.get(sequence):
                sequence.tokens[-len(own) :] = array("i", own)
                step.plan.chunks[index] = step.plan.chunks[index]._replace(tokens=sequence.tokens[-len(own) - 1 :])
        return self.counts

    def verify(self, step: Step[Writer], tokens: list[Token | None]) -> list[Token | None]:
        """Drops all from a sequence's first wrong guess on. Returns the tokens of the rows that are left."""
        if not self.counts:
            return tokens
        drawn, kept, read = iter(tokens), list[Token | None](), []
        for sequence, position in step.read:
            is_last = position + 1 == len(sequence.tokens)
            own = [next(drawn) for _ in range(len(sequence.owner.indices) if is_last else 1)]
            if position >= len(sequence.tokens):
                continue
            kept += own
            read.append((sequence, position))
            if sequence in self.counts and not is_last:
                if own[0] is not None and own[0].id == sequence.tokens[position + 1]:
                    self.accepted += 1
                else:
                    self._scheduler.rewind(sequence, position + 1)
        step.read = read
        for index, (sequence, chunk) in enumerate(zip(step.sequences, step.plan.chunks, strict=True)):
            step.plan.chunks[index] = chunk._replace(tokens=chunk.tokens[: len(sequence.tokens) - chunk.first_position])
        self.guessed += sum(self.counts.values())
        return kept
