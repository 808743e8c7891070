"""One tensor of a checkpoint or a state dict, before it is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from framework import UnsupportedError


class LowRank(NamedTuple):
    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank], times the adapter's scale


@dataclass(frozen=True, eq=False)
class Entry:
    source: Path | torch.Tensor
    key: str
    dtype: torch.dtype | str  # a name, where it cannot be read
    shape: tuple[int, ...]
    part: tuple[int | slice, ...] = ()  # one expert's share, where the source holds all the experts
    delta: LowRank | None = None  # of an adapter that is stored with the model

    def readable_dtype(self) -> torch.dtype:
        if isinstance(self.dtype, str):
            raise UnsupportedError(f"it reads float32, float16 and bfloat16 weights, and {self.key} is {self.dtype}")
        return self.dtype

    def read(self) -> torch.Tensor:
        if isinstance(self.source, torch.Tensor):
            return self.source[self.part].to(self.dtype if isinstance(self.dtype, torch.dtype) else None)
        # Mapped anew for each tensor: pages of one long-lived mapping would count as memory until the load ended.
        with safe_open(self.source, "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(self.key)
        return tensor[self.part] if self.delta is None else _merged(tensor, self.delta)

    def shares_memory(self, other: "Entry") -> bool:
        if isinstance(self.source, Path) or isinstance(other.source, Path):
            return False
        one, two = ((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (self.source, other.source))
        return one == two and self.part == other.part

    def has_values_of(self, other: "Entry") -> bool:
        if self.shares_memory(other):
            return True
        own = self.read()
        return torch.equal(own, other.read().to(own.device))


def _merged(weight: torch.Tensor, delta: LowRank) -> torch.Tensor:
    """float64 holds each term exactly and they are added in order, so every machine gets the same bits."""
    merged, down = torch.empty(weight.shape), delta.down.double()
    for rows, saved, up in zip(*(each.split(32) for each in (merged, weight, delta.up.double())), strict=True):
        total = saved.to(torch.float64, copy=True)
        for column, row in zip(up.T, down, strict=True):
            total.addr_(column, row)
        rows.copy_(total)
    return merged
