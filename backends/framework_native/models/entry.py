"""One tensor of a checkpoint or a state dict, before it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

import torch

from framework import UnsupportedError
from framework_native.kernels.quantised import QuantisedWeight

# Reads one tensor, and pickles, since ranks read for themselves. For a quantised stack it takes an expert's number.
Reader: TypeAlias = Callable[..., torch.Tensor | QuantisedWeight]


class LowRank(NamedTuple):
    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank], times the adapter's scale


@dataclass(frozen=True, eq=False)
class Entry:
    source: torch.Tensor | Reader
    key: str
    dtype: torch.dtype | str  # a name, where it cannot be read; float32 if it is quantised
    shape: tuple[int, ...]  # of its values
    part: tuple[int | slice, ...] = ()  # one expert's share, where the source holds all the experts
    stored_bits: float | None = None  # if it is quantised: for each weight, with its share of the scales
    transposed: bool = False  # `shape` ends in [inputs, outputs], whereas a QuantisedWeight is always the other way

    @property
    def quantised(self) -> bool:
        return self.stored_bits is not None

    def readable_dtype(self) -> torch.dtype:
        if isinstance(self.dtype, str):
            raise UnsupportedError(f"it reads float32, float16 and bfloat16 weights, and {self.key} is {self.dtype}")
        return self.dtype

    def read(self) -> torch.Tensor:
        """Its values, as floating-point numbers."""
        if isinstance(tensor := self._stored(), QuantisedWeight):
            tensor = tensor.values().T if self.transposed else tensor.values()
        return tensor

    def read_matrix(self) -> torch.Tensor | QuantisedWeight:
        return self._stored() if self.quantised else self.read()

    def _stored(self) -> torch.Tensor | QuantisedWeight:
        if isinstance(self.source, torch.Tensor):
            return self.source[self.part].to(self.dtype if isinstance(self.dtype, torch.dtype) else None)
        if isinstance(stored := self.source(*self.part[:1] if self.stored_bits else ()), torch.Tensor):
            return stored[self.part]
        return stored.rows(cast(slice, self.part[-1])) if self.part else stored

    def shares_memory(self, other: "Entry") -> bool:
        if not (isinstance(self.source, torch.Tensor) and isinstance(other.source, torch.Tensor)):
            return self.source is other.source and self.part == other.part
        one, two = ((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (self.source, other.source))
        return one == two and self.part == other.part

    def has_values_of(self, other: "Entry") -> bool:
        if self.shares_memory(other):
            return True
        own = self.read()
        return torch.equal(own, other.read().to(own.device))
