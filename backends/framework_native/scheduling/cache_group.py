"""What the scheduler asks of each kind of cache. A kind has its own rules for hits, forks, rewinding and release."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.plan import StepPlan
from framework_native.scheduling.sequence import TokenSequence


class BlockTable(ABC):
    """The blocks that one sequence holds in one group."""

    @abstractmethod
    def wanted(self, sequence: TokenSequence[Any], end: int) -> int:
        """How many more blocks it needs to run up to this position."""

    @abstractmethod
    def peak(self, sequence: TokenSequence[Any], longest_chunk: int) -> int:
        """The most blocks more that it holds at once on its way through its tokens."""

    @abstractmethod
    def extend(self, sequence: TokenSequence[Any], end: int, blocks: list[int], plan: StepPlan) -> Sequence[int]:
        """Takes the blocks that it wanted, and returns its chunk's table."""

    @abstractmethod
    def commit(self, sequence: TokenSequence[Any], count: int) -> Sequence[int] | None:
        """Once `computed` has grown by `count`: caches what is finished, and releases what it will not read again.

        Returns a table that serves single tokens until the block is nearly full, if it needs nothing more for those.
        """

    @abstractmethod
    def rewind(self, sequence: TokenSequence[Any], length: int) -> None:
        """Before the sequence is cut to this length."""

    @abstractmethod
    def fork(self) -> "BlockTable": ...

    @abstractmethod
    def release(self) -> None: ...


class CacheGroup(ABC):
    """The layers that have one spec. Prefixes are counted in blocks, and named by their last block's hash."""

    def __init__(self, index: int, pool: BlockPool, block_size: int, prefix_caching: bool) -> None:
        self.index = index
        self.pool = pool
        self.block_size = block_size
        self.prefix_caching = prefix_caching
        self.filling: dict[bytes, int] = {}  # blocks that the step now being planned will add to the prefix cache

    def find(self, block_hash: bytes) -> int | None:
        block = self.pool.find(self.index, block_hash)
        return self.filling.get(block_hash) if block is None else block

    def is_readable(self, block_hash: bytes) -> bool:
        """Whether a chunk of this very step can start from a prefix that `longest_hit` found."""
        return True

    @abstractmethod
    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        """The longest prefix, of at most `limit` blocks, from which a sequence can go on."""

    @abstractmethod
    def open(self, sequence: TokenSequence[Any], hit: int, shared: int) -> BlockTable:
        """For a sequence that starts after `hit` blocks. Some other text has the same first `shared` blocks."""

    @abstractmethod
    def headroom(self, sequences: int, draft_tokens: int | None = None) -> int:
        """The blocks that decoding sequences are soon likely to want; with draft tokens, the most for one step."""
