"""The one form that every quantised format is brought to, with nothing lost, on its way to the kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

# What a code stands for: itself, the FP8 number with its bits, or its entry in a table of 16 float32 values.
Levels: TypeAlias = Literal["integer", "e4m3"] | tuple[float, ...]

LINE = 16  # inputs whose codes the CPU kernels pack together
SUPERGROUP = 256  # inputs that share an outer factor


class Factors(NamedTuple):
    """One number for each group of each output."""

    inner: Tensor  # [outputs, groups]: float32, float16 or bfloat16; int8 if there is an `outer`
    outer: Tensor | None = None  # [outputs, inputs / SUPERGROUP] in float16, as GGUF's K types have

    def values(self) -> Tensor:
        if self.outer is None:
            return self.inner.float()
        return self.inner.float() * self.outer.float().repeat_interleave(self.inner.shape[1] // self.outer.shape[1], 1)

    def of_rows(self, pick: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(pick(self.inner), None if self.outer is None else pick(self.outer))


@dataclass(frozen=True, eq=False)
class QuantisedWeight:
    """A matrix whose weights are (level of the code - zero) * scale - minimum, in float32.

    Codes take a byte each only while one matrix is loaded. Kernels pack them, and must not keep these tensors."""

    codes: Tensor  # uint8, [outputs, inputs]
    bits: int  # every code is below 2 ** bits
    levels: Levels
    group_size: int  # consecutive columns of `codes` that share a scale; the last group may be short
    scales: Factors
    zeros: int | Tensor = 0  # for integer levels: one for all, or int16 [outputs, groups]
    minima: Factors | None = None
    order: Tensor | None = None  # int64 [inputs]: the input that each column of `codes` multiplies, if not its own

    @property
    def outputs(self) -> int:
        return self.codes.shape[0]

    @property
    def inputs(self) -> int:
        return self.codes.shape[1]

    @property
    def has_whole_lines(self) -> bool:
        """Whether the CPU kernels can keep it packed. They widen it to float32 if not."""
        return self.group_size % LINE == 0 or self.group_size >= self.inputs

    @property
    def unit(self) -> float:
        """A power of two of which every level is a multiple that fits 8 bits, for integer dot products; else 0."""
        if self.levels == "e4m3" or not self.has_whole_lines:
            return 0
        if self.levels == "integer":
            return 1
        fitting = (
            unit
            for unit in (2.0**-power for power in range(8))
            if all(level % unit == 0 and abs(level) < 128 * unit for level in self.levels)
        )
        return next(fitting, 0)

    def rows(self, index: slice | Tensor) -> "QuantisedWeight":
        def pick(tensor: Tensor) -> Tensor:
            return tensor[index]

        return replace(
            self,
            codes=pick(self.codes),
            scales=self.scales.of_rows(pick),
            zeros=self.zeros if isinstance(self.zeros, int) else pick(self.zeros),
            minima=self.minima.of_rows(pick) if self.minima else None,
        )

    def values(self) -> Tensor:
        """In float32, with the inputs in their own order."""

        def spread(groups: Tensor) -> Tensor:
            return groups.repeat_interleave(self.group_size, 1)[:, : self.inputs]

        if self.levels == "integer":
            values = self.codes.float() - (self.zeros if isinstance(self.zeros, int) else spread(self.zeros))
        elif self.levels == "e4m3":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = torch.tensor(self.levels, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        values *= spread(self.scales.values())
        if self.minima:
            values -= spread(self.minima.values())
        return values if self.order is None else values[:, self.order.argsort()]
