"""The KV cache's blocks: who holds them, and which prefixes the free ones still remember."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.touched = 0  # blocks from here on have never been used, so the system has not committed their memory
        self._references: dict[int, int] = {}
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but cached, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        return self.total - self.used

    @property
    def cached(self) -> int:
        return len(self._evictable)

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def allocate(self) -> int:
        """Takes a blank block before new memory, and new memory before a cached prefix."""
        if self._blank:
            block = self._blank.pop()
        elif self.touched < self.total:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._references[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._references[block] = self.references(block) + 1

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that it is evicted first: a block is useless without those before it.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                if block in self._key_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def remember(self, key: bytes, block: int) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def empty(self) -> None:
        """Once no block is held, and their memory has gone back to the system."""
        self.forget_all()
        self._blank.clear()
        self.touched = 0

    def forget_all(self) -> None:
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._block_of.clear()
        self._key_of.clear()
