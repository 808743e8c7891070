"""Which part of a model each rank holds. Nothing need divide evenly."""

from dataclasses import dataclass
from typing import Protocol

_ALIGNMENT = 16  # a GPU's matmuls slow down on other widths


class Heads(Protocol):
    @property
    def query_heads(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...


def _split(total: int, count: int, index: int) -> range:
    return range(-(-total * index // count), -(-total * (index + 1) // count))


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1
    # Whether the matmul that ends a block is split by inputs and summed. That halves the exchanges between
    # ranks but splits sums, which changes the bits.
    splits_sums: bool = False

    def everyone(self) -> list["Shard"]:
        return [Shard(rank, self.ranks, self.splits_sums) for rank in range(self.ranks)]

    def part(self, total: int) -> range:
        unit = _ALIGNMENT if total >= _ALIGNMENT * self.ranks else 1
        units = _split(-(-total // unit), self.ranks, self.rank)
        return range(units.start * unit, min(units.stop * unit, total))

    def parts(self, total: int) -> list[range]:
        return [shard.part(total) for shard in self.everyone()]

    def widths(self, total: int) -> list[int]:
        return [len(part) for part in self.parts(total)]

    def kv_heads(self, heads: Heads) -> range:
        """With more ranks than KV heads, several ranks hold the same one."""
        if self.ranks <= heads.kv_heads:
            return _split(heads.kv_heads, self.ranks, self.rank)
        head = self.rank * heads.kv_heads // self.ranks
        return range(head, head + 1)

    def query_heads(self, heads: Heads) -> range:
        kv_heads, group = self.kv_heads(heads), heads.query_heads // heads.kv_heads
        sharers = [shard.rank for shard in self.everyone() if shard.kv_heads(heads) == kv_heads]
        own = _split(len(kv_heads) * group, len(sharers), sharers.index(self.rank))
        return range(kv_heads.start * group + own.start, kv_heads.start * group + own.stop)
