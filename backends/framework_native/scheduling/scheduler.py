"""Continuous batching on one token budget, oldest request first."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Generic

from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.plan import Chunk, Plan, embedded_within
from framework_native.scheduling.sequence import Owner, TokenSequence


@dataclass(slots=True)
class Step(Generic[Owner]):
    plan: Plan = field(default_factory=Plan)
    sequences: list[TokenSequence[Owner]] = field(default_factory=list)  # one for each chunk
    read: list[tuple[TokenSequence[Owner], int]] = field(default_factory=list)  # whose each row of logits is, and where
    filled: dict[bytes, int] = field(default_factory=dict)  # the blocks that this step completes, by key
    rows: int = 0


class Scheduler(Generic[Owner]):
    """Every sequence must fit the pool alone. The oldest is then never preempted, so all of them finish."""

    def __init__(self, pool: BlockPool, block_size: int, max_seqs: int, max_tokens: int, prefix_caching: bool) -> None:
        self.pool = pool
        self.running: list[TokenSequence[Owner]] = []  # those that hold blocks, oldest first
        self.waiting: OrderedDict[TokenSequence[Owner], None] = OrderedDict()
        self.preemptions = 0
        self._block_size = block_size
        self._max_seqs = max_seqs
        self._max_tokens = max_tokens
        self._prefix_caching = prefix_caching

    def add(self, sequence: TokenSequence[Owner]) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: TokenSequence[Owner]) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self._release(sequence)

    def fork(self, parent: TokenSequence[Owner], owner: Owner) -> TokenSequence[Owner]:
        """A copy of a running sequence, on the same blocks."""
        child = replace(parent, owner=owner, tokens=parent.tokens[:], blocks=[*parent.blocks], keys=[*parent.keys])
        self.pool.share(child.blocks)
        self.running.insert(self.running.index(parent) + 1, child)
        return child

    def schedule(self) -> Step[Owner] | None:
        step, seen = Step[Owner](), 0
        while self._has_room(step, len(step.sequences)) and seen < len(self.running):
            sequence = self.running[seen]
            if sequence.computed == len(sequence.tokens):
                seen += 1
            elif self._blocks_wanted(sequence) > self.pool.free:
                self._preempt_newest()
            else:
                self._add_chunk(step, sequence)
                seen += 1
        while self._has_room(step, len(self.running)) and self.waiting and self._admit(next(iter(self.waiting)), step):
            self._add_chunk(step, self.running[-1])
        return step if step.sequences else None

    def commit(self, step: Step[Owner]) -> None:
        """Records that the step ran, or will before any other. Only now may later steps find its blocks."""
        for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True):
            if sequence.blocks:  # else it was removed meanwhile
                sequence.computed += len(chunk.tokens)
                sequence.wanted_from = max(sequence.wanted_from, sequence.computed)
                for key, block in self._filled(sequence, chunk.first_position, sequence.computed):
                    self.pool.remember(key, block)

    def spare_rows(self) -> int:
        """How many more tokens the next step is sure to run, if all it has to do is one for each sequence."""
        count = len(self.running)
        if self.waiting or count > self._max_seqs or any(len(each.tokens) - each.computed > 1 for each in self.running):
            return 0
        # Each may start a block, copy a shared one, and end in one more.
        return max(0, min(self._max_tokens - count, (self.pool.free - 3 * count) * self._block_size))

    def rewind(self, sequence: TokenSequence[Owner], length: int) -> None:
        """Drops tokens that are not committed yet."""
        blocks = -(-length // self._block_size)
        self.pool.release(sequence.blocks[blocks:])
        del sequence.tokens[length:], sequence.blocks[blocks:]

    def _has_room(self, step: Step[Owner], sequences: int) -> bool:
        return step.rows < self._max_tokens and sequences < self._max_seqs

    def _blocks_missing(self, sequence: TokenSequence[Owner]) -> int:
        return -(-len(sequence.tokens) // self._block_size) - len(sequence.blocks)

    def _must_copy(self, sequence: TokenSequence[Owner]) -> bool:
        """Whether the part-filled block that it writes next is shared with a fork."""
        index, offset = divmod(sequence.computed, self._block_size)
        return offset > 0 and self.pool.references(sequence.blocks[index]) > 1

    def _blocks_wanted(self, sequence: TokenSequence[Owner]) -> int:
        return self._blocks_missing(sequence) + self._must_copy(sequence)

    def _add_chunk(self, step: Step[Owner], sequence: TokenSequence[Owner]) -> None:
        size, start = self._block_size, sequence.computed
        if self._must_copy(sequence):
            shared, own = sequence.blocks[start // size], self.pool.allocate()
            step.plan.copies.append((shared, own))
            sequence.blocks[start // size] = own
            self.pool.release([shared])
        sequence.blocks.extend([self.pool.allocate() for _ in range(self._blocks_missing(sequence))])

        end = min(len(sequence.tokens), start + self._max_tokens - step.rows)
        embedded = embedded_within(sequence.embedded, start, end) if sequence.embedded else ()
        step.plan.chunks.append(Chunk(start, sequence.tokens[start:end], sequence.blocks, embedded, sequence.adapter))
        step.sequences.append(sequence)
        step.rows += end - start
        for position in range(max(start, sequence.wanted_from), end):
            step.plan.logit_rows.append(step.rows - end + position)
            step.read.append((sequence, position))
        while sequence.tokens[end - 1] < 0:  # a block with a placeholder, or a blank for a guess, has no name yet
            end -= 1
        for key, block in self._filled(sequence, start, end):
            step.filled.setdefault(key, block)

    def _filled(self, sequence: TokenSequence[Owner], start: int, end: int) -> list[tuple[bytes, int]]:
        """The blocks to cache once these positions are computed, with their keys."""
        indices = range(start // self._block_size, end // self._block_size) if self._prefix_caching else ()
        return [(sequence.block_key(index, self._block_size), sequence.blocks[index]) for index in indices]

    def _admit(self, sequence: TokenSequence[Owner], step: Step[Owner]) -> bool:
        prefix = list(self._known_prefix(sequence, step)) if self._prefix_caching else []
        wanted = self._blocks_missing(sequence) - sum(self.pool.references(block) > 0 for block in prefix)
        # One spare block for each running sequence, or the newcomer would be preempted before it got anywhere.
        if wanted + len(self.running) > self.pool.free:
            return False
        self.pool.share(prefix)
        sequence.blocks, sequence.computed = prefix, len(prefix) * self._block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _known_prefix(self, sequence: TokenSequence[Owner], step: Step[Owner]) -> Iterator[int]:
        """Counts blocks that this very step fills, so requests that arrive together compute their prefix once."""
        # Logits are not cached, so a position that wants them runs; and so does the last, to make a chunk.
        for index in range(min(sequence.wanted_from, len(sequence.tokens) - 1) // self._block_size):
            key = sequence.block_key(index, self._block_size)
            block = self.pool.find(key)
            if block is None and (block := step.filled.get(key)) is None:
                return
            yield block

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: TokenSequence[Owner]) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
