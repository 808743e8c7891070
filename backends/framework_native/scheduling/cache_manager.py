"""Makes the cache groups act as one: a sequence hits, grows, forks and rewinds in all of them or in none."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.cache_group import BlockTable, CacheGroup
from framework_native.scheduling.cache_layout import CacheLayout, Paged
from framework_native.scheduling.paged_group import PagedGroup
from framework_native.scheduling.plan import StepPlan
from framework_native.scheduling.sequence import TokenSequence
from framework_native.scheduling.state_group import StateGroup

_Sequence: TypeAlias = TokenSequence[Any]


class CacheManager:
    def __init__(self, layout: CacheLayout, prefix_caching: bool) -> None:
        self.pool = BlockPool(layout)
        self.held: dict[_Sequence, list[BlockTable]] = {}  # for each running sequence, one table for each group
        self._block_size = layout.block_size
        self._prefix_caching = prefix_caching
        self._groups: list[CacheGroup] = [
            PagedGroup(index, self.pool, layout.block_size, prefix_caching, spec.window)
            if isinstance(spec, Paged)
            else StateGroup(index, self.pool, layout.block_size, prefix_caching)
            for index, (spec, *_) in enumerate(layout.groups)
        ]

    def start_step(self) -> None:
        for group in self._groups:
            group.filling.clear()

    def admit(self, sequence: _Sequence, longest_chunk: int, reads_cache: bool) -> bool:
        """Starts it at its longest cached prefix, if there is room for it and for those that run to go on."""
        hit, shared = self._look_up(sequence) if reads_cache and self._prefix_caching else (0, 0)
        if hit and not all(group.is_readable(sequence.hashes[hit - 1]) for group in self._groups):
            return False  # waiting one step costs less than computing the prefix again
        if sequence.bidirectional:
            longest_chunk += max(len(each.vectors) for each in sequence.embedded)
        others = len(self.held)
        tables = self.held[sequence] = [group.open(sequence, hit, shared) for group in self._groups]
        sequence.computed = hit * self._block_size
        pairs = zip(self._groups, tables, strict=True)
        if not self.pool.fits([table.peak(sequence, longest_chunk) + group.headroom(others) for group, table in pairs]):
            self.release(sequence)
            return False
        sequence.has_borrowed |= hit > 0
        return True

    def reserve(self, sequence: _Sequence, end: int, plan: StepPlan, compact: bool) -> list[Sequence[int]] | None:
        """The tables of a chunk that runs up to `end`, or None if the pool is too full."""
        tables = self.held[sequence]
        wanted = [table.wanted(sequence, end) for table in tables]
        if not any(wanted):
            blocks: list[list[int]] = [[] for _ in tables]
        elif self.pool.fits(wanted):
            blocks = self.pool.allocate(wanted, compact)
        else:
            return None
        sequence.steady_until = 0
        return [table.extend(sequence, end, own, plan) for table, own in zip(tables, blocks, strict=True)]

    def commit(self, sequence: _Sequence, count: int) -> None:
        sequence.computed += count
        tables = [table.commit(sequence, count) for table in self.held[sequence]]
        if len(steady := [table for table in tables if table is not None]) == len(tables):
            sequence.tables = steady
            sequence.steady_until = (sequence.computed // self._block_size + 1) * self._block_size - 1

    def has_room_for_drafts(self, draft_tokens: int) -> bool:
        return self.pool.fits([group.headroom(len(self.held), draft_tokens) for group in self._groups])

    def rewind(self, sequence: _Sequence, length: int) -> None:
        for table in self.held.get(sequence, ()):
            table.rewind(sequence, length)
        sequence.computed, sequence.steady_until = min(sequence.computed, length), 0

    def fork(self, parent: _Sequence, child: _Sequence) -> None:
        self.held[child] = [table.fork() for table in self.held[parent]]
        parent.steady_until = child.steady_until = 0

    def release(self, sequence: _Sequence) -> None:
        for table in self.held.pop(sequence):
            table.release()
        sequence.computed = sequence.steady_until = 0

    def evict(self, sequence: _Sequence) -> None:
        """Takes every block of its text out of the prefix cache, whoever computed it."""
        for group in self._groups:
            for block_hash in sequence.hashes:
                self.pool.forget(group.index, block_hash)

    def _look_up(self, sequence: _Sequence) -> tuple[int, int]:
        """In blocks: the longest prefix that every group has, and the longest that any has."""
        # Logits and activations are not cached, so a position that wants them runs, as does the last, to make a chunk.
        if not (limit := min(sequence.wanted_from, sequence.uncached_from, sequence.confirmed - 1) // self._block_size):
            return 0, 0
        sequence.block_hash(limit - 1, self._block_size)
        hits = [group.longest_hit(sequence.hashes, limit) for group in self._groups]
        shared = max(hits)
        # A group that has a prefix need not have a shorter one.
        while (hit := min(hits)) < max(hits):
            hits = [group.longest_hit(sequence.hashes, hit) for group in self._groups]
        return hit, shared
