"""Tensors in memory as a model's weights. Shards are gathered, and LoRA merged, as each tensor is read."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from framework.backend import LazyWeight
from framework_native.models.architecture import Architecture
from framework_native.models.entry import Entry
from framework_native.models.weights import Weights

# No arithmetic here is wider than float32.
_DTYPES = {each: each for each in (torch.float32, torch.float16, torch.bfloat16)} | {torch.float64: torch.float32}


@dataclass(frozen=True, eq=False, kw_only=True)
class LazyEntry(Entry):
    """Its `source` is on the meta device."""

    whole: Callable[[], torch.Tensor]
    identity: Hashable

    def read(self) -> torch.Tensor:
        return Entry.read(replace(self, source=self.whole()))

    def shares_memory(self, other: Entry) -> bool:
        return isinstance(other, LazyEntry) and (self.identity, self.part) == (other.identity, other.part)


def weights_in_memory(model: str, given: Sequence[LazyWeight], architecture: Architecture) -> Weights:
    @functools.lru_cache(maxsize=2)  # a layer's stacks of experts, which are read one expert at a time
    def stacked(number: int) -> torch.Tensor:
        return given[number].read()

    entries = [
        LazyEntry(
            torch.empty(each.shape, dtype=each.dtype, device="meta"),
            each.name,
            _DTYPES.get(each.dtype, str(each.dtype)),
            each.shape,
            whole=functools.partial(stacked, number) if len(each.shape) == 3 else each.read,
            identity=each.identity,
        )
        for number, each in enumerate(given)
    ]
    return Weights(model, entries, architecture)
