"""The cache's blocks: who holds them, and which prefixes the free ones still remember.

Groups have blocks of different sizes, so the memory is lent to them in slabs of one size. A slab that has no held block
can go to any group. With one group, a slab is a block.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from framework_native.scheduling.cache_layout import CacheLayout


@dataclass(slots=True)
class _Share:
    """One group's part of the pool."""

    units: int  # of a block
    per_slab: int
    used: int = 0
    held_slabs: int = 0
    blank: dict[int, list[int]] = field(default_factory=dict)  # by slab; no list is empty
    evictable: OrderedDict[int, int] = field(default_factory=OrderedDict)  # free but cached, and since when
    block_of: dict[bytes, int] = field(default_factory=dict)

    def slabs_wanted(self, blocks: int) -> int:
        return max(0, -(-(self.used + blocks) // self.per_slab) - self.held_slabs)


@dataclass(slots=True)
class _Slab:
    share: _Share
    held: int = 0


class BlockPool:
    def __init__(self, layout: CacheLayout) -> None:
        self.total = layout.num_blocks
        self._total_slabs, self._slab_units, self._block_units = layout.slabs, layout.slab_units, layout.block_units
        self._shares = [_Share(group.units, self._slab_units // group.units) for group in layout.groups]
        self._touched = 0  # slabs from here on have never been used, so the system has not committed their memory
        self._slabs: dict[int, _Slab] = {}  # those that a group has
        self._blank_slabs: list[int] = []
        self._idle: OrderedDict[int, int] = OrderedDict()  # slabs with cached blocks and no held one, and since when
        self._references: dict[int, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._clock = itertools.count()

    @property
    def used(self) -> int:
        """Counted as `total` is, in blocks of every paged layer."""
        return self._in_blocks(sum(share.used * share.units for share in self._shares))

    @property
    def cached(self) -> int:
        return self._in_blocks(sum(len(share.evictable) * share.units for share in self._shares))

    @property
    def touched_units(self) -> int:
        return self._touched * self._slab_units

    def used_by(self, group: int) -> int:
        return self._shares[group].used

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def is_private(self, block: int) -> bool:
        """Whether its one holder may overwrite it."""
        return self._references[block] == 1 and block not in self._hash_of

    def fits(self, wanted: Sequence[int]) -> bool:
        """Whether each group can have this many more blocks, all at once."""
        pairs = zip(self._shares, wanted, strict=True)
        return sum(share.held_slabs + share.slabs_wanted(count) for share, count in pairs) <= self._total_slabs

    def allocate(self, wanted: Sequence[int], compact: bool = False) -> list[list[int]]:
        """Blocks that fit, for each group: blank ones before new memory, and new memory before a cached prefix.

        With `compact`, a group fills the slabs that it holds first, whatever they have cached.
        """
        pairs = [*zip(self._shares, wanted, strict=True)]
        # First the slabs that each group needs, so that no group takes one that another cannot do without.
        taken = [[self._in_new_slab(share) for _ in range(share.slabs_wanted(count))] for share, count in pairs]
        choose = self._in_held_slab if compact else self._cheapest
        for blocks, (share, count) in zip(taken, pairs, strict=True):
            blocks += [choose(share) for _ in range(count - len(blocks))]
        return taken

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._references:
                self._references[block] += 1
            else:
                del self._slabs[block // self._slab_units].share.evictable[block]
                self._hold(block)

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that it is evicted first: a block is useless without those before it.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            number = block // self._slab_units
            slab, now = self._slabs[number], next(self._clock)
            slab.held -= 1
            slab.share.used -= 1
            if not slab.held:
                slab.share.held_slabs -= 1
                self._idle[number] = now
            if block in self._hash_of:
                slab.share.evictable[block] = now
            else:
                self._make_blank(block)

    def find(self, group: int, block_hash: bytes) -> int | None:
        return self._shares[group].block_of.get(block_hash)

    def remember(self, group: int, block_hash: bytes, block: int) -> bool:
        """Puts a held block in the prefix cache, unless that has its like. Says whether it did."""
        block_of = self._shares[group].block_of
        if is_new := block_hash not in block_of and block not in self._hash_of:
            block_of[block_hash], self._hash_of[block] = block, block_hash
        return is_new

    def forget(self, group: int, block_hash: bytes) -> None:
        share = self._shares[group]
        if (block := share.block_of.pop(block_hash, None)) is not None:
            del self._hash_of[block]
            if share.evictable.pop(block, None) is not None:
                self._make_blank(block)

    def forget_all(self) -> None:
        for group, share in enumerate(self._shares):
            for block_hash in [*share.block_of]:
                self.forget(group, block_hash)

    def empty(self) -> None:
        """Once no block is held, and their memory has gone back to the system."""
        self.forget_all()
        self._blank_slabs.clear()
        self._touched = 0

    def _in_blocks(self, units: int) -> int:
        return min(self.total, -(-units // self._block_units))

    def _hold(self, block: int) -> int:
        number = block // self._slab_units
        slab = self._slabs[number]
        if not slab.held:
            slab.share.held_slabs += 1
            self._idle.pop(number, None)
        slab.held += 1
        slab.share.used += 1
        self._references[block] = 1
        return block

    def _make_blank(self, block: int) -> None:
        number = block // self._slab_units
        share = self._slabs[number].share
        blank = share.blank.setdefault(number, [])
        blank.append(block)
        if len(blank) == share.per_slab:
            del share.blank[number], self._slabs[number], self._idle[number]
            self._blank_slabs.append(number)

    def _blocks_of(self, share: _Share, number: int) -> range:
        first = number * self._slab_units
        return range(first, first + share.per_slab * share.units, share.units)

    def _evict(self, share: _Share, block: int) -> int:
        del share.evictable[block], share.block_of[self._hash_of.pop(block)]
        return block

    def _take_blank(self, share: _Share, number: int) -> int:
        block = share.blank[number].pop()
        if not share.blank[number]:
            del share.blank[number]
        return self._hold(block)

    def _in_new_slab(self, share: _Share) -> int:
        """A block in a slab that has no held one."""
        if (number := next((each for each in reversed(share.blank) if each in self._idle), None)) is not None:
            return self._take_blank(share, number)
        if self._blank_slabs:
            number = self._blank_slabs.pop()
        elif self._touched < self._total_slabs:
            number = self._touched
            self._touched += 1
        else:
            number, _ = self._idle.popitem(last=False)
            owner = self._slabs[number].share
            cached = [block for block in self._blocks_of(owner, number) if block in owner.evictable]
            if owner is share:  # the slab's other blocks can stay
                return self._hold(self._evict(share, min(cached, key=share.evictable.__getitem__)))
            for block in cached:
                self._evict(owner, block)
            owner.blank.pop(number, None)
        self._slabs[number] = _Slab(share)
        share.blank[number] = [*reversed(self._blocks_of(share, number))]
        return self._take_blank(share, number)

    def _cheapest(self, share: _Share) -> int:
        """For a group that has room in the slabs that it holds."""
        if share.blank:
            return self._take_blank(share, next(reversed(share.blank)))
        block, since = next(iter(share.evictable.items()))
        has_blank_slab = self._blank_slabs or self._touched < self._total_slabs
        if has_blank_slab or next(iter(self._idle.values()), since) < since:
            return self._in_new_slab(share)
        return self._hold(self._evict(share, block))

    def _in_held_slab(self, share: _Share) -> int:
        if (number := next((each for each in share.blank if each not in self._idle), None)) is not None:
            return self._take_blank(share, number)
        block = next(each for each in share.evictable if each // self._slab_units not in self._idle)
        return self._hold(self._evict(share, block))
