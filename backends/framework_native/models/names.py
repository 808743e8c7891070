"""From the names in a checkpoint or a state dict to those that a model's blocks use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# What DistributedDataParallel, torch.compile and activation checkpointing put into names.
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    prefix: str  # some checkpoints leave it out
    buffers: tuple[str, ...] = ()  # endings of saved tensors that are not weights
    unused: str | None = None  # the pattern that starts the names of weights that inference does not use
    renames: tuple[tuple[str, str], ...] = ()  # patterns of other layouts' names, and what replaces them
    vision: str | None = None  # the pattern that starts the names of a vision tower and its connector

    def own_name(self, key: str) -> str | None:
        """What the blocks call a checkpoint's or state dict's tensor; None where it belongs to the vision side."""
        name = _WRAPPERS.sub("", key)
        if self.vision and re.match(self.vision, name):
            return None
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name.removeprefix(self.prefix)

    def skips(self, own_name: str) -> bool:
        return own_name.endswith(self.buffers) or bool(self.unused and re.match(self.unused, own_name))


class Stacked(NamedTuple):
    """One tensor that stands for a matrix or a bias of every expert."""

    shape: tuple[int, ...]
    parts: Mapping[str, tuple[int | slice, ...]]  # each one's name, and its place
