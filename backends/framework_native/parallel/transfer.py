"""Hands weights in memory to the ranks over their sockets. A rank asks for each tensor as it comes to it."""

import copy
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import ClassVar, NamedTuple

import torch

from framework_native.models.entry import Entry
from framework_native.models.in_memory import LazyEntry
from framework_native.models.weights import Weights


class Fetch(NamedTuple):
    """A rank's request for a tensor, by its name in the decoder."""

    name: str


@dataclass(frozen=True, eq=False, kw_only=True)
class RemoteEntry(Entry):
    engine: ClassVar[Connection]  # set in a rank's process
    name: str
    memory: int  # equal for tied tensors

    def read(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.readable_dtype())
        self.engine.send(Fetch(self.name))
        self.engine.recv_bytes_into(raw_bytes(tensor))
        return tensor

    def shares_memory(self, other: Entry) -> bool:
        return isinstance(other, RemoteEntry) and (self.memory, self.part) == (other.memory, other.part)


def for_ranks(weights: Weights) -> Weights:
    """The decoder's tensors without their values, so that they can be sent. Ranks map those in files themselves."""
    sent, memories = copy.copy(weights), dict[object, int]()
    sent.unread, sent._vision = dict(weights.unread), []
    for name, each in weights.unread.items():
        if isinstance(each, LazyEntry):
            memory = memories.setdefault(each.identity, len(memories))
            facts = each.source, each.key, each.dtype, each.shape, each.part
            sent.unread[name] = RemoteEntry(*facts, name=name, memory=memory)
    return sent


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
