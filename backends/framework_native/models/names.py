"""From the names in a checkpoint or a state dict to those that a model's blocks use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# What DistributedDataParallel, PEFT, torch.compile and activation checkpointing put into names.
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model\.model)\.)+|\b(_orig_mod|_checkpoint_wrapped_module)\.")
# transformers saves a tower's tensors under other names than they have in memory, and in an adapter.
_TOWER_LAYOUTS = re.compile(r"^model\.|vision_model\.")
TOWER = "tower:"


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

    def any_name(self, key: str) -> str:
        """`own_name`, or for the vision side a name that starts with TOWER."""
        return self.own_name(key) or TOWER + _TOWER_LAYOUTS.sub("", _WRAPPERS.sub("", key))

    def skips(self, own_name: str) -> bool:
        return own_name.endswith(self.buffers) or bool(self.unused and re.match(self.unused, own_name))


class Stacked(NamedTuple):
    """One tensor that stands for a matrix or a bias of every expert."""

    shape: tuple[int, ...]
    parts: Mapping[str, tuple[int | slice, ...]]  # each one's name, and its place
