"""Keys and values in blocks of tokens, for full and for sliding-window attention."""

import copy
from array import array
from collections.abc import Sequence
from typing import Any

from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.cache_group import BlockTable, CacheGroup
from framework_native.scheduling.cache_layout import NO_BLOCK
from framework_native.scheduling.plan import BlockCopy, StepPlan
from framework_native.scheduling.sequence import TokenSequence


class PagedGroup(CacheGroup):
    """A chunk may read blocks that the same step fills, since each layer writes all its keys before it attends."""

    def __init__(self, index: int, pool: BlockPool, block_size: int, prefix_caching: bool, window: int | None) -> None:
        super().__init__(index, pool, block_size, prefix_caching)
        self.window = window

    def first_seen(self, position: int) -> int:
        """The first block that a token at this position attends to."""
        return 0 if self.window is None else max(0, position - self.window + 1) // self.block_size

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        if self.window is None:
            return next((index for index in range(limit) if self.find(hashes[index]) is None), limit)
        hit = index = limit
        while index > self.first_seen(hit * self.block_size):
            index -= 1
            if self.find(hashes[index]) is None:
                hit = index
        return hit

    def open(self, sequence: TokenSequence[Any], hit: int, shared: int) -> BlockTable:
        first = self.first_seen(hit * self.block_size)
        blocks = [block for block in map(self.find, sequence.hashes[first:hit]) if block is not None]
        self.pool.share(blocks)
        return _PagedTable(self, first, blocks)

    def headroom(self, sequences: int, draft_tokens: int | None = None) -> int:
        # With draft tokens, each may start a block, copy a shared one, and end in one more.
        return sequences if draft_tokens is None else 3 * sequences + -(-draft_tokens // self.block_size)


class _PagedTable(BlockTable):
    def __init__(self, group: PagedGroup, first: int, blocks: list[int]) -> None:
        self._group = group
        self._first = first  # the blocks before it are behind the window
        self._blocks = array("i", [NO_BLOCK] * first + blocks)  # an array reaches a GPU with no conversion
        self._hashed = len(self._blocks)

    def wanted(self, sequence: TokenSequence[Any], end: int) -> int:
        # Blocks that stay are taken for the whole prompt at once, so that a newer one cannot starve it half way.
        return self._missing(len(sequence.tokens) if self._group.window is None else end) + self._must_copy(sequence)

    def peak(self, sequence: TokenSequence[Any], longest_chunk: int) -> int:
        whole = self.wanted(sequence, len(sequence.tokens))
        if (window := self._group.window) is None:
            return whole
        return min(whole, (window + longest_chunk) // self._group.block_size + 2 - len(self._blocks) + self._first)

    def extend(self, sequence: TokenSequence[Any], end: int, blocks: list[int], plan: StepPlan) -> Sequence[int]:
        group, size = self._group, self._group.block_size
        if self._must_copy(sequence):
            index = sequence.computed // size
            shared, self._blocks[index] = self._blocks[index], blocks.pop()
            plan.copies.append(BlockCopy(group.index, shared, self._blocks[index]))
            group.pool.release([shared])
        self._blocks.extend(blocks)
        if group.prefix_caching:
            for index in range(self._hashed, min(end, sequence.known) // size):
                group.filling.setdefault(sequence.block_hash(index, size), self._blocks[index])
        return self._blocks

    def commit(self, sequence: TokenSequence[Any], count: int) -> Sequence[int] | None:
        group, size = self._group, self._group.block_size
        settled = min(sequence.computed, sequence.confirmed)
        if group.prefix_caching:
            for index in range(self._hashed, settled // size):
                group.pool.remember(group.index, sequence.block_hash(index, size), self._blocks[index])
            self._hashed = settled // size
        if (first := group.first_seen(settled)) > self._first:
            group.pool.release(self._blocks[self._first : first])
            self._blocks[self._first : first] = array("i", [NO_BLOCK] * (first - self._first))
            self._first = first
        return self._blocks if sequence.computed % size and not self._must_copy(sequence) else None

    def rewind(self, sequence: TokenSequence[Any], length: int) -> None:
        kept = -(-length // self._group.block_size)
        self._group.pool.release(self._blocks[kept:])
        del self._blocks[kept:]

    def fork(self) -> BlockTable:
        child = copy.copy(self)
        child._blocks = self._blocks[:]
        self._group.pool.share(self._blocks[self._first :])
        return child

    def release(self) -> None:
        self._group.pool.release(self._blocks[self._first :])

    def _missing(self, length: int) -> int:
        return -(-length // self._group.block_size) - len(self._blocks)

    def _must_copy(self, sequence: TokenSequence[Any]) -> bool:
        """Whether the part-filled block that it writes next is shared with a fork."""
        index, offset = divmod(sequence.computed, self._group.block_size)
        return offset > 0 and self._group.pool.references(self._blocks[index]) > 1
