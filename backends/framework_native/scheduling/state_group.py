"""Fixed-size states, as convolutions and recurrent layers have.

A state cannot be cut back, so a chunk saves it at every position that may be wanted: its end, each draft token, and
snapshots for the prefix cache. A state that is shared or cached is only read, and the next goes to another block.
"""

import copy
from collections.abc import Sequence
from typing import Any

from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.cache_group import BlockTable, CacheGroup
from framework_native.scheduling.cache_layout import NO_BLOCK
from framework_native.scheduling.plan import StepPlan
from framework_native.scheduling.sequence import TokenSequence

# A chat's next turn may differ in the prompt's last tokens, where a template opens the reply or its thinking.
_UNSHARED_TAIL = 8


class StateGroup(CacheGroup):
    """Snapshots lie on block boundaries: near a prompt's end, where prompts part, and the last that a text reached."""

    def __init__(self, index: int, pool: BlockPool, block_size: int, prefix_caching: bool) -> None:
        super().__init__(index, pool, block_size, prefix_caching)
        self.provisional: set[bytes] = set()  # snapshots that only their own sequence knows of, and will replace

    def is_readable(self, block_hash: bytes) -> bool:
        return self.pool.find(self.index, block_hash) is not None

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        return next((hit for hit in range(limit, 0, -1) if self.find(hashes[hit - 1]) is not None), 0)

    def open(self, sequence: TokenSequence[Any], hit: int, shared: int) -> BlockTable:
        size, states = self.block_size, {}
        if hit and (block := self.find(sequence.hashes[hit - 1])) is not None:
            self.pool.share([block])
            self.provisional.discard(sequence.hashes[hit - 1])
            states[0] = block
        last = min(sequence.wanted_from, sequence.confirmed - 1)
        wanted = {shared, last // size, (last - _UNSHARED_TAIL) // size} if self.prefix_caching else set()
        return _StateTable(self, states, {each * size for each in wanted if each > hit}, hit * size)

    def headroom(self, sequences: int, draft_tokens: int | None = None) -> int:
        return -(-sequences // self.block_size) if draft_tokens is None else sequences + draft_tokens


class _StateTable(BlockTable):
    def __init__(self, group: StateGroup, states: dict[int, int], snapshots: set[int], hashed: int) -> None:
        self._group = group
        self._states = states  # by position, counted from `computed`; each entry has a reference of its own
        self._snapshots = snapshots  # positions whose states are to stay in the prefix cache
        self._hashed = hashed  # the last position that was offered to the prefix cache
        self._latest: bytes | None = None  # its provisional snapshot

    def wanted(self, sequence: TokenSequence[Any], end: int) -> int:
        return len(self._saved(sequence, end)) - self._can_overwrite(sequence)

    def peak(self, sequence: TokenSequence[Any], longest_chunk: int) -> int:
        return len(self._snapshots) + sequence.draft_tokens + 2

    def extend(self, sequence: TokenSequence[Any], end: int, blocks: list[int], plan: StepPlan) -> Sequence[int]:
        group, start = self._group, sequence.computed
        if self._can_overwrite(sequence):
            blocks.append(self._states[0])
            group.pool.share(blocks[-1:])
        table = [self._states.get(0, NO_BLOCK), *[NO_BLOCK] * (end - start)]
        for position, block in zip(self._saved(sequence, end), blocks, strict=True):
            table[position - start] = self._states[position - start] = block
            if position <= sequence.known and (block_hash := self._hash_at(sequence, position)):
                group.filling.setdefault(block_hash, block)
        return table

    def commit(self, sequence: TokenSequence[Any], count: int) -> Sequence[int] | None:
        pool, settled = self._group.pool, min(sequence.computed, sequence.confirmed)
        self._states = {offset - count: block for offset, block in self._states.items()}
        self._cache_up_to(sequence, settled)
        pool.release([self._states.pop(offset) for offset in [*self._states] if sequence.computed + offset < settled])
        return [self._states[0]] * 2 if len(self._states) == 1 and pool.is_private(self._states[0]) else None

    def rewind(self, sequence: TokenSequence[Any], length: int) -> None:
        last = length - sequence.computed
        # States of draft tokens that ran in earlier steps, and are now accepted; the next chunk may overwrite them.
        self._cache_up_to(sequence, min(length, sequence.computed))
        self._group.pool.release([block for offset, block in self._states.items() if offset > last])
        self._states = {offset - min(last, 0): block for offset, block in self._states.items() if offset <= last}

    def fork(self) -> BlockTable:
        child = copy.copy(self)
        child._states = dict(self._states)
        self._group.pool.share(self._states.values())
        return child

    def release(self) -> None:
        if self._latest is not None:
            self._group.provisional.discard(self._latest)
        self._group.pool.release([*self._states.values()])

    def _saved(self, sequence: TokenSequence[Any], end: int) -> list[int]:
        """The positions at which a chunk that ends here saves its state, in order."""
        positions = {end, *range(sequence.confirmed, end), *self._snapshots}
        if self._group.prefix_caching:
            positions.add(min(end, sequence.confirmed) // self._group.block_size * self._group.block_size)
        return sorted(position for position in positions if sequence.computed < position <= end)

    def _can_overwrite(self, sequence: TokenSequence[Any]) -> bool:
        """Not if the sequence may be rewound to it."""
        block = self._states.get(0)
        return block is not None and sequence.computed < sequence.confirmed and self._group.pool.is_private(block)

    def _hash_at(self, sequence: TokenSequence[Any], position: int) -> bytes | None:
        blocks, offset = divmod(position, self._group.block_size)
        is_cached = self._group.prefix_caching and not offset
        return sequence.block_hash(blocks - 1, self._group.block_size) if is_cached else None

    def _cache_up_to(self, sequence: TokenSequence[Any], end: int) -> None:
        for offset, block in sorted(self._states.items()):
            if self._hashed < sequence.computed + offset <= end:
                self._cache(sequence, sequence.computed + offset, block)
        self._hashed = end

    def _cache(self, sequence: TokenSequence[Any], position: int, block: int) -> None:
        group = self._group
        if (block_hash := self._hash_at(sequence, position)) is None:
            return
        if not group.pool.remember(group.index, block_hash, block):
            group.provisional.discard(block_hash)  # a second text came this way
        elif position not in self._snapshots:
            # Nobody knows where a reply will end, so each boundary's snapshot replaces the one before.
            if self._latest is not None and self._latest in group.provisional:
                group.provisional.remove(self._latest)
                group.pool.forget(group.index, self._latest)
            group.provisional.add(block_hash)
            self._latest = block_hash
