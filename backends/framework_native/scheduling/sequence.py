"""A run of tokens, and how much of it is in the cache."""

import hashlib
import sys
from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from framework_native.scheduling.plan import Embedded

Owner = TypeVar("Owner")

_UNSALTED = bytes(32)


def root_hash(cache_salt: str | None) -> bytes:
    """What a sequence's first block has for a parent. Sequences share blocks only where their roots are equal."""
    if cache_salt is None:
        return _UNSALTED
    # Another function than the blocks', so that no salt can be made to equal some block's hash.
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=len(_UNSALTED)).digest()


@dataclass(slots=True, eq=False)
class TokenSequence(Generic[Owner]):
    """It has no prefill or decode phase: each step closes some of the gap between `computed` and its length.

    With no gap, it waits for its next tokens.
    """

    owner: Owner
    tokens: MutableSequence[int]  # the last may be a placeholder
    wanted_from: int = 0  # the logits of this position and all later ones are still to be read
    generates: bool = True  # otherwise no token follows the last, whose logits are then not wanted
    draft_tokens: int = 0  # how many of the last tokens may yet be rejected
    computed: int = 0
    cached_tokens: int | None = None  # what the prefix cache gave it when it first ran
    reads_cache: bool = True
    uncached_from: int = sys.maxsize  # no prefix hit may pass this position, whose activations are wanted
    has_borrowed: bool = False  # whether it ever took blocks that another had computed
    adapter: str | None = None
    embedded: Sequence[Embedded] = ()
    bidirectional: bool = False  # the rows of each of those attend to each other
    rope_offsets: Any = None  # M-RoPE's, by position; the last row holds for all later ones
    root: bytes = _UNSALTED
    # What its keys and values depend on besides its tokens, each with the position from which it matters.
    extra_keys: list[tuple[int, bytes]] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    # Up to this length, it can run one token after another on `tables`, and no group needs to hear of it.
    steady_until: int = 0
    tables: Sequence[Sequence[int]] = ()

    @property
    def confirmed(self) -> int:
        """It is never rewound to less than this length."""
        return len(self.tokens) - self.draft_tokens

    @property
    def known(self) -> int:
        """How many tokens can be hashed."""
        return self.confirmed - (self.tokens[self.confirmed - 1] < 0)

    def chunk_end(self, end: int) -> int:
        """The first position from this one on at which a chunk may end. A row needs all the keys that it sees."""
        for first, vectors in self.embedded if self.bidirectional else ():
            if first < end < first + len(vectors):
                return first + len(vectors)
        return end

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Names a full block by its tokens and extra keys and, through its parent's hash, by all those before them."""
        while len(self.hashes) <= index:
            start = len(self.hashes) * block_size
            content = array("I", self.tokens[start : start + block_size]).tobytes()
            content += b"".join(b"%d:%b" % key for key in self.extra_keys if start <= key[0] < start + block_size)
            self.hashes.append(hashlib.sha256((self.hashes[-1] if self.hashes else self.root) + content).digest())
        return self.hashes[index]
