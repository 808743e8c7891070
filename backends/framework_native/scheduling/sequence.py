"""A run of tokens, and how much of it is in the KV cache."""

import hashlib
from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from framework_native.scheduling.plan import Embedded

Owner = TypeVar("Owner")


@dataclass(slots=True, eq=False)
class TokenSequence(Generic[Owner]):
    """It has no prefill or decode phase: each step closes some of the gap between `computed` and its length.

    With no gap, it waits for its next tokens.
    """

    owner: Owner
    tokens: MutableSequence[int]  # the last may be a placeholder
    wanted_from: int = 0  # the logits of this position and all later ones are still to be read
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # what the prefix cache gave it when it first ran
    keys: list[bytes] = field(default_factory=list)
    adapter: str | None = None
    embedded: Sequence[Embedded] = ()
    # What its keys and values depend on besides its tokens, each with the position from which it matters.
    marks: list[tuple[int, bytes]] = field(default_factory=list)

    def block_key(self, index: int, block_size: int) -> bytes:
        """Names a full block by its tokens and marks and, through its parent's key, by all those before them."""
        while len(self.keys) <= index:
            start = len(self.keys) * block_size
            content = array("I", self.tokens[start : start + block_size]).tobytes()
            content += b"".join(b"%d:%b" % mark for mark in self.marks if start <= mark[0] < start + block_size)
            self.keys.append(hashlib.sha256((self.keys[-1] if self.keys else b"") + content).digest())
        return self.keys[index]
