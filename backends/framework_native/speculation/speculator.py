"""Adds draft tokens to a step, and afterwards rewrites the step as if only the accepted ones had been there."""

from array import array
from collections.abc import Mapping
from typing import Protocol

from framework.backend import Token
from framework.decoding import Writer
from framework_native.intake import Sequence
from framework_native.scheduling.scheduler import ScheduledStep, Scheduler

MOST_SEQUENCES = 16
# A step's fixed cost, which is reading the weights, in rows. It is 7 to 20 on the CPUs measured; the low end is safe.
_FIXED_ROWS = 6
_MOST_DRAFT_TOKENS = 35


class Proposer(Protocol):
    def count(self, sequence: Sequence, most: int, least_chance: float) -> int:
        """How many tokens to propose, such that all are accepted with at least this chance. It must be quick."""

    def propose(self, counts: Mapping[Sequence, int]) -> list[list[int]]:
        """The draft tokens of each, whose tokens already end in that many blanks."""

    def forget(self, sequence: Sequence) -> None: ...

    def flush_cache(self) -> None: ...

    def sleep(self) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Speculator:
    def __init__(self, scheduler: Scheduler[Writer], proposer: Proposer) -> None:
        self.proposed = self.accepted = 0
        self.proposer = proposer
        self._scheduler = scheduler
        self._counts: dict[Sequence, int] = {}  # how many draft tokens each sequence of this step ends in

    @property
    def is_active(self) -> bool:
        """Whether the batch is one in which draft tokens can pay."""
        return len(self._scheduler.running) <= MOST_SEQUENCES and not self._scheduler.waiting

    def lookahead(self) -> dict[Sequence, int]:
        """How many draft tokens each wants. They take only what plain decoding leaves, so they displace nothing."""
        running, counts = self._scheduler.running, dict[Sequence, int]()
        if not (self.is_active and (spare := self._scheduler.spare_rows())):
            return counts
        # A draft token costs one row, and if it is accepted saves its sequence's share of a step.
        least_chance = len(running) / (len(running) + _FIXED_ROWS)
        for sequence in running:
            writer, length = sequence.owner, len(sequence.tokens)
            most = min(spare, _MOST_DRAFT_TOKENS, writer.max_length - length - 1)
            can_speculate = length > writer.rules.prompt_length and most > 0 and not writer.is_steered
            if can_speculate and (count := self.proposer.count(sequence, most, least_chance)):
                counts[sequence] = count
                spare -= count
        return counts

    def fill(self, step: ScheduledStep[Writer]) -> None:
        """As the step runs, since a draft model takes its time."""
        self._counts = {sequence: sequence.draft_tokens for sequence in step.sequences if sequence.draft_tokens}
        if not self._counts:
            return
        drafts = dict(zip(self._counts, self.proposer.propose(self._counts), strict=True))
        for index, sequence in enumerate(step.sequences):
            if own := drafts.get(sequence):
                sequence.tokens[-len(own) :] = array("i", own)
                step.plan.chunks[index] = step.plan.chunks[index]._replace(tokens=sequence.tokens[-len(own) - 1 :])

    def verify(self, step: ScheduledStep[Writer], tokens: list[Token | None]) -> list[Token | None]:
        """Drops all from a sequence's first rejected token on. Returns the tokens of the rows that are left."""
        counts, self._counts = self._counts, {}
        if not counts:
            return tokens
        drawn, kept, read = iter(tokens), list[Token | None](), []
        for sequence, position in step.read:
            is_last = position + 1 == len(sequence.tokens)
            own = [next(drawn) for _ in range(len(sequence.owner.indices) if is_last else 1)]
            if position >= len(sequence.tokens):
                continue
            kept += own
            read.append((sequence, position))
            if sequence in counts:
                if not is_last and own[0] is not None and own[0].id == sequence.tokens[position + 1]:
                    self.accepted += 1
                else:
                    self._scheduler.settle_drafts(sequence, position + 1)
        step.read = read
        for index, (sequence, chunk) in enumerate(zip(step.sequences, step.plan.chunks, strict=True)):
            step.plan.chunks[index] = chunk._replace(tokens=chunk.tokens[: len(sequence.tokens) - chunk.first_position])
        self.proposed += sum(counts.values())
        return kept
