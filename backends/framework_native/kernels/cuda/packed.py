"""Quantised weights as a GPU holds them. A code's bits lie in one or two planes, so that none crosses a byte."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from framework_native.kernels.quantised import Factors, Levels, QuantisedWeight

# For codes of so many bits, how many are in the low plane and in the high one.
PLANES = {1: (1, 0), 2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist()  # for GPUs without FP8


class Format(NamedTuple):
    """Weights of one format can be joined, and share their compiled kernels."""

    bits: int
    levels: Levels
    group_size: int | None  # None for whole rows
    zero: int | None  # None if each group has its own
    scales: tuple[torch.dtype, ...]  # of the inner factors, and of any outer ones
    minima: tuple[torch.dtype, ...]
    reordered: bool

    @classmethod
    def of(cls, weight: QuantisedWeight) -> "Format":
        def dtypes(factors: Factors | None) -> tuple[torch.dtype, ...]:
            return tuple(each.dtype for each in factors or () if each is not None)

        return cls(
            bits=weight.bits,
            levels=weight.levels,
            group_size=weight.group_size if weight.group_size < weight.inputs else None,
            zero=weight.zeros if isinstance(weight.zeros, int) else None,
            scales=dtypes(weight.scales),
            minima=dtypes(weight.minima),
            reordered=weight.order is not None,
        )

    def __str__(self) -> str:
        kind = {"integer": f"int{self.bits}", "e4m3": "fp8"}.get(str(self.levels), f"table{self.bits}")
        notes = {"zeros": self.zero is None, "minima": self.minima, "reordered": self.reordered}
        return " ".join([f"{kind}/{self.group_size or 'row'}", *(word for word, holds in notes.items() if holds)])


@dataclass(frozen=True, eq=False)
class Packed:
    """Stands for a tensor of [outputs, inputs], or of [experts, outputs, inputs]."""

    format: Format
    inputs: int
    dtype: torch.dtype  # to which a weight is restored
    arrays: dict[str, Tensor]  # the planes and the groups' numbers, each with a row for each output
    table: Tensor | None  # each code's level
    order: Tensor | None  # [inputs], or [experts, inputs]

    @classmethod
    def of(cls, weight: QuantisedWeight, dtype: torch.dtype, device: torch.device) -> "Packed":
        codes, (low, high) = weight.codes.to(device), PLANES[weight.bits]
        numbers = {"scales": weight.scales.inner, "outer_scales": weight.scales.outer, "zeros": weight.zeros}
        if weight.minima:
            numbers |= {"minima": weight.minima.inner, "outer_minima": weight.minima.outer}
        arrays = {
            name: each.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, each in numbers.items()
            if isinstance(each, Tensor)
        }
        arrays["low"] = _plane(codes, 0, low)
        if high:
            arrays["high"] = _plane(codes, low, high)
        levels = _E4M3 if weight.levels == "e4m3" else weight.levels
        table = None if levels == "integer" else torch.tensor(levels, dtype=torch.float32, device=device)
        order = None if weight.order is None else weight.order.to(device, torch.int32, copy=True)
        return cls(Format.of(weight), weight.inputs, dtype, arrays, table, order)

    @classmethod
    def cat(cls, parts: Sequence["Packed"]) -> "Packed":
        """They have one format and one order."""
        return parts[0]._with(lambda name: torch.cat([part.arrays[name] for part in parts]))

    @classmethod
    def stack(cls, parts: Sequence["Packed"]) -> "Packed":
        orders = [part.order for part in parts if part.order is not None]
        stacked = parts[0]._with(lambda name: torch.stack([part.arrays[name] for part in parts]))
        return replace(stacked, order=torch.stack(orders) if orders else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.arrays["low"].shape[:-1], self.inputs

    @property
    def device(self) -> torch.device:
        return self.arrays["low"].device

    def __getitem__(self, index: int | slice) -> "Packed":
        """A view of some outputs, or of a stack's expert."""
        view = self._with(lambda name: self.arrays[name][index])
        return view if self.order is None or self.order.dim() == 1 else replace(view, order=self.order[index])

    def _with(self, array: Callable[[str], Tensor]) -> "Packed":
        return replace(self, arrays={name: array(name) for name in self.arrays})


def _plane(codes: Tensor, first_bit: int, width: int) -> Tensor:
    """`width` bits of each code. A byte has those of consecutive inputs, the first in its lowest bits."""
    count = 8 // width
    if missing := -codes.shape[1] % count:
        codes = functional.pad(codes, (0, missing))
    plane = codes.new_zeros(len(codes), codes.shape[1] // count)
    for place in range(count):
        plane |= (codes[:, place::count] >> first_bit & (1 << width) - 1) << place * width
    return plane
