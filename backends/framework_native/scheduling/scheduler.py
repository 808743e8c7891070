"""Continuous batching on one token budget, oldest request first."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Generic

from framework_native.scheduling.cache_layout import CacheLayout
from framework_native.scheduling.cache_manager import CacheManager
from framework_native.scheduling.plan import Chunk, StepPlan, embedded_within
from framework_native.scheduling.sequence import Owner, TokenSequence

_BLANK = -1  # stands for a draft token until it is proposed


@dataclass(slots=True)
class ScheduledStep(Generic[Owner]):
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[TokenSequence[Owner]] = field(default_factory=list)  # one for each chunk
    read: list[tuple[TokenSequence[Owner], int]] = field(default_factory=list)  # whose each row of logits is, and where
    rows: int = 0


class Scheduler(Generic[Owner]):
    """Every sequence must fit the pool alone. The oldest then always gets its turn, so all of them finish."""

    def __init__(self, layout: CacheLayout, max_seqs: int, max_tokens: int, prefix_caching: bool) -> None:
        self.cache = CacheManager(layout, prefix_caching)
        self.running: list[TokenSequence[Owner]] = []  # those that hold blocks, oldest first
        self.waiting: OrderedDict[TokenSequence[Owner], None] = OrderedDict()
        self.preemptions = 0
        self._max_seqs = max_seqs
        self._max_tokens = max_tokens
        # One that did not fit even alone, since its blocks lay scattered over the slabs. It starts afresh, by itself.
        self._exclusive: TokenSequence[Owner] | None = None

    def __contains__(self, sequence: TokenSequence[Owner]) -> bool:
        return sequence in self.cache.held or sequence in self.waiting

    def add(self, sequence: TokenSequence[Owner], first: bool = False) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not first)

    def remove(self, sequence: TokenSequence[Owner]) -> None:
        if sequence is self._exclusive:
            self._exclusive = None
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def fork(self, parent: TokenSequence[Owner], owner: Owner) -> TokenSequence[Owner]:
        """A copy of a running sequence, on the same blocks."""
        child = replace(parent, owner=owner, tokens=parent.tokens[:], hashes=[*parent.hashes])
        self.cache.fork(parent, child)
        self.running.insert(self.running.index(parent) + 1, child)
        return child

    def schedule(self, lookahead: Mapping[TokenSequence[Owner], int] | None = None) -> ScheduledStep[Owner] | None:
        """A sequence in `lookahead` gets that many blanks for draft tokens, if they fit."""
        step = ScheduledStep[Owner]()
        self.cache.start_step()
        self._continue_running(step, lookahead or {})
        while step.rows < self._max_tokens and len(self.running) < self._max_seqs and self._admit_oldest():
            if not self._add_chunk(step, self.running[-1]):
                self._preempt_newest()
                break
        return step if step.sequences else None

    def commit(self, step: ScheduledStep[Owner]) -> None:
        """Records that the step ran, or will before any other. Only now may later steps find its blocks."""
        for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True):
            if (end := sequence.computed + 1) <= sequence.steady_until:
                sequence.computed = sequence.wanted_from = end
            elif sequence in self.cache.held:  # else it was removed meanwhile
                self.cache.commit(sequence, len(chunk.tokens))
                sequence.wanted_from = max(sequence.wanted_from, sequence.computed)

    def recompute(self, sequence: TokenSequence[Owner]) -> None:
        """Takes a running sequence's blocks away, and puts it first in the queue."""
        self.running.remove(sequence)
        self.cache.release(sequence)
        self.add(sequence, first=True)

    def spare_rows(self) -> int:
        """How many draft tokens the next step has room for, if all it has to do is one token for each sequence."""
        count = len(self.running)
        if self.waiting or count > self._max_seqs or any(len(each.tokens) - each.computed > 1 for each in self.running):
            return 0
        rows = max(0, self._max_tokens - count)
        while rows and not self.cache.has_room_for_drafts(rows):
            rows //= 2
        return rows

    def settle_drafts(self, sequence: TokenSequence[Owner], length: int) -> None:
        """Keeps its draft tokens up to this length, and drops the rest without trace."""
        self.cache.rewind(sequence, length)
        del sequence.tokens[length:]
        sequence.draft_tokens = 0

    def _continue_running(self, step: ScheduledStep[Owner], lookahead: Mapping[TokenSequence[Owner], int]) -> None:
        chunks, logit_rows, sequences, read = step.plan.chunks, step.plan.logit_rows, step.sequences, step.read
        max_tokens, max_seqs = self._max_tokens, self._max_seqs
        for sequence in self.running:  # preemption shortens the list from its end
            start, tokens, row = sequence.computed, sequence.tokens, step.rows
            if row >= max_tokens or len(chunks) >= max_seqs:
                return
            if start == len(tokens):
                continue
            if sequence in lookahead and self._add_with_blanks(step, sequence, lookahead[sequence]):
                continue
            is_decoding = start == len(tokens) - 1 == sequence.wanted_from and sequence.generates
            if is_decoding and start < sequence.steady_until and not (sequence.draft_tokens or sequence.embedded):
                # This runs for every token, and `Chunk(...)` takes twice as long.
                chunks.append(tuple.__new__(Chunk, (start, tokens[start:], sequence.tables, (), sequence.adapter)))
                sequences.append(sequence)
                logit_rows.append(row)
                read.append((sequence, start))
                step.rows = row + 1
                continue
            while sequence in self.cache.held and not self._add_chunk(step, sequence):
                self._preempt_newest()

    def _add_with_blanks(self, step: ScheduledStep[Owner], sequence: TokenSequence[Owner], count: int) -> bool:
        sequence.tokens.extend([_BLANK] * count)
        sequence.draft_tokens = count
        if step.rows + len(sequence.tokens) - sequence.computed <= self._max_tokens and self._add_chunk(step, sequence):
            return True
        self.settle_drafts(sequence, sequence.confirmed)
        return False

    def _add_chunk(self, step: ScheduledStep[Owner], sequence: TokenSequence[Owner]) -> bool:
        start, length = sequence.computed, len(sequence.tokens)
        end = sequence.chunk_end(min(length, start + self._max_tokens - step.rows))
        if (tables := self.cache.reserve(sequence, end, step.plan, compact=sequence is self._exclusive)) is None:
            return False
        embedded = embedded_within(sequence.embedded, start, end) if sequence.embedded else ()
        chunk = Chunk(start, sequence.tokens[start:end], tables, embedded, sequence.adapter)
        if sequence.rope_offsets is not None:
            step.plan.rope_offsets.append((step.rows, sequence.rope_offsets.take(range(start, end), 0, mode="clip")))
        step.plan.chunks.append(chunk)
        step.sequences.append(sequence)
        step.rows += end - start
        for position in range(max(start, sequence.wanted_from), end if sequence.generates else min(end, length - 1)):
            step.plan.logit_rows.append(step.rows - end + position)
            step.read.append((sequence, position))
        return True

    def _admit_oldest(self) -> bool:
        if not self.waiting or (self._exclusive is not None and self.running):
            return False
        sequence = next(iter(self.waiting))
        reads_cache = sequence.reads_cache and sequence is not self._exclusive
        if not self.cache.admit(sequence, self._max_tokens, reads_cache):
            if self.running or not self.cache.admit(sequence, self._max_tokens, reads_cache=False):
                return False
            self._exclusive = sequence
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self.cache.release(sequence)
        self.add(sequence, first=True)
        self.preemptions += 1
        if not self.running:
            self._exclusive = sequence
