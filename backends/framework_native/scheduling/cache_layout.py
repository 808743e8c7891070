"""What each layer caches, and how those caches share one buffer.

Layers with equal specs form a cache group. One of a group's blocks holds all its layers: `block_size` tokens' keys and
values, or one sequence's states. A block's id is its offset in the buffer, in units that all groups share, so kernels
need not know how the pool divides the memory among them.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

NO_BLOCK = -1  # in a table, where there is nothing to read or to write

_STATE_ITEMSIZE = 4
_ALIGNMENT = 64
_MOST_WASTE = 1 / 16  # of a slab, for blocks whose size does not divide it
_STATES_OF_ONE_CHUNK = 6  # the one that it reads, its last, and its snapshots


@dataclass(frozen=True)
class Paged:
    """Keys and values for each token. With a window, a token sees that many positions, its own included."""

    kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True)
class State:
    """A fixed number of float32 values for each sequence. They are zeros before its first token."""

    size: int


CacheSpec: TypeAlias = Paged | State


class GroupLayout(NamedTuple):
    spec: CacheSpec
    layers: int
    block_bytes: int  # of all its layers, one after another
    units: int  # how many a block takes up; the same on every rank


class CachePlace(NamedTuple):
    group: int
    layer: int  # among the group's


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """One rank's buffer. Block `b` of any group starts at byte `b * unit_bytes`."""

    block_size: int
    groups: tuple[GroupLayout, ...]
    places: tuple[CachePlace, ...]  # one for each spec that was given
    unit_bytes: int
    num_blocks: int = 0  # the budget: this many blocks of every paged group, which the groups may divide otherwise

    @classmethod
    def of(
        cls, specs_by_rank: Sequence[Sequence[CacheSpec]], block_size: int, itemsize: int, rank: int = 0
    ) -> "CacheLayout":
        """From every rank's specs, in the model's order. `itemsize` is that of keys and values."""
        layers: dict[tuple[CacheSpec, ...], int] = {}
        places = []
        for kind in zip(*specs_by_rank, strict=True):
            count = layers.setdefault(kind, 0)
            places.append(CachePlace([*layers].index(kind), count))
            layers[kind] += 1

        def layer_bytes(spec: CacheSpec) -> int:
            if isinstance(spec, State):
                return spec.size * _STATE_ITEMSIZE
            return 2 * block_size * spec.kv_heads * spec.head_dim * itemsize

        ranks = range(len(specs_by_rank))
        sizes = [[count * layer_bytes(kind[each]) for kind, count in layers.items()] for each in ranks]
        # A whole number of any layer's keys, so that a kernel may see the buffer as an array of those.
        grains = [
            math.lcm(_ALIGNMENT, *(layer_bytes(kind[each]) // 2 for kind in layers if isinstance(kind[each], Paged)))
            if len(layers) > 1
            else sizes[each][0]
            for each in ranks
        ]
        units = [max(-(-sizes[each][group] // grains[each]) for each in ranks) for group in range(len(layers))]
        common = math.gcd(*units)
        groups = tuple(
            GroupLayout(kind[rank], count, sizes[rank][group], units[group] // common)
            for group, (kind, count) in enumerate(layers.items())
        )
        return cls(block_size=block_size, groups=groups, places=tuple(places), unit_bytes=grains[rank] * common)

    def with_blocks(self, num_blocks: int) -> "CacheLayout":
        return replace(self, num_blocks=num_blocks)

    @property
    def slab_units(self) -> int:
        """The pool lends its memory to the groups in slabs of this size."""
        units = [group.units for group in self.groups]
        sizes = itertools.count(max(units), max(units))
        return next(size for size in sizes if all(size % each <= size * _MOST_WASTE for each in units))

    @property
    def slabs(self) -> int:
        """Enough for one sequence of `num_blocks` blocks."""
        slab, states = self.slab_units, _STATES_OF_ONE_CHUNK
        if not any(isinstance(group.spec, Paged) for group in self.groups):
            states = max(states, self.num_blocks)
        return sum(
            -(-(self.num_blocks if isinstance(group.spec, Paged) else states) // (slab // group.units))
            for group in self.groups
        )

    @property
    def total_units(self) -> int:
        return self.slabs * self.slab_units

    @property
    def total_bytes(self) -> int:
        return self.total_units * self.unit_bytes

    @property
    def block_units(self) -> int:
        """What `num_blocks` and the stats count as one block: `block_size` tokens in every paged layer."""
        return sum(group.units for group in self.groups if isinstance(group.spec, Paged)) or self.groups[0].units

    def blocks_within(self, budget: int) -> int:
        """The largest `num_blocks` whose buffer takes at most this many bytes, or 0."""
        low, high = 0, max(0, budget) // (self.block_units * self.unit_bytes)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.with_blocks(middle).total_bytes <= budget else (low, middle - 1)
        return low

    def blocks_for(self, sequences: int, context: int) -> int:
        """A `num_blocks` with which this many sequences of this length all run at once."""
        states = sum(_STATES_OF_ONE_CHUNK * group.units for group in self.groups if isinstance(group.spec, State))
        return sequences * (-(-context // self.block_size) + -(-states // self.block_units))
