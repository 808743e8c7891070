"""Which part of a model each rank holds. Nothing need divide evenly."""

from dataclasses import dataclass

from framework_native.models.architecture import Architecture

_ALIGNMENT = 16  # a GPU's products slow down on other widths


def _split(total: int, count: int, index: int) -> range:
    return range(-(-total * index // count), -(-total * (index + 1) // count))


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1
    # Whether the second product of each pair is split by inputs and summed. That halves the exchanges between
    # ranks but splits sums, which changes the bits.
    splits_sums: bool = False

    def everyone(self) -> list["Shard"]:
        return [Shard(rank, self.ranks, self.splits_sums) for rank in range(self.ranks)]

    def part(self, total: int) -> range:
        unit = _ALIGNMENT if total >= _ALIGNMENT * self.ranks else 1
        units = _split(-(-total // unit), self.ranks, self.rank)
        return range(units.start * unit, min(units.stop * unit, total))

    def widths(self, total: int) -> list[int]:
        return [len(shard.part(total)) for shard in self.everyone()]

    def kv_heads(self, architecture: Architecture) -> range:
        """With more ranks than KV heads, several ranks hold the same one."""
        if self.ranks <= architecture.kv_heads:
            return _split(architecture.kv_heads, self.ranks, self.rank)
        head = self.rank * architecture.kv_heads // self.ranks
        return range(head, head + 1)

    def query_heads(self, architecture: Architecture) -> range:
        kv_heads, group = self.kv_heads(architecture), architecture.query_heads // architecture.kv_heads
        sharers = [shard.rank for shard in self.everyone() if shard.kv_heads(architecture) == kv_heads]
        own = _split(len(kv_heads) * group, len(sharers), sharers.index(self.rank))
        return range(kv_heads.start * group + own.start, kv_heads.start * group + own.stop)
