"""A model's weights on the GPU."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from framework_native.kernels.cuda.packed import Format, Packed
from framework_native.kernels.quantised import QuantisedWeight
from framework_native.kernels.weights import Part, Weight, release_tensors


@dataclass(eq=False)
class Matrix:
    weight: "Tensor | Packed | Joined"  # [outputs, inputs]
    bias: Tensor | None
    gated: bool
    stack: "Matrix | None" = None  # of which it is a view

    @property
    def format(self) -> Format | None:
        return self.weight.format if isinstance(self.weight, Packed) else None


@dataclass(frozen=True)
class Joined:
    """A weight whose parts differ in format, so that each takes a launch. They have the bias."""

    parts: Sequence[Matrix]
    by_experts: bool = False  # otherwise their outputs follow one another

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axis = list(self.parts[0].weight.shape), 0 if self.by_experts else -2
        shape[axis] = sum(part.weight.shape[axis] for part in self.parts)
        return tuple(shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].weight.dtype

    @property
    def device(self) -> torch.device:
        return self.parts[0].weight.device


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool


@dataclass(frozen=True)
class CudaKernels:
    device: torch.device
    dtype: torch.dtype

    def matrix(self, parts: Sequence[Part], bias: Tensor | None = None, gated: bool = False) -> Matrix:
        runs = [list(run) for _, run in itertools.groupby(parts, _joining_key)]
        if len(runs) == 1:
            own_bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
            return Matrix(self._weight(parts), own_bias, gated)
        biases = [None] * len(runs) if bias is None else bias.split([sum(each.outputs for each in run) for run in runs])
        return Matrix(Joined(list(map(self.matrix, runs, biases))), None, gated)

    def stack(self, matrices: Sequence[Matrix]) -> Matrix:
        """Its weight is [expert, outputs, inputs], and the matrices become views of that."""
        if any(isinstance(matrix.weight, Joined) for matrix in matrices):  # some gate differs from what it scales
            halves = zip(*map(_split_in_halves, matrices), strict=True)
            stack = Matrix(Joined(list(map(_stacked, halves))), None, gated=True)
        else:
            stack = _stacked(matrices)
        for matrix in matrices:
            matrix.stack = stack
        return stack

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> Norm:
        return Norm(self.vector(weight), None if bias is None else self.vector(bias), epsilon, centered)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def release(self, matrices: Sequence[Matrix]) -> Callable[[], None]:
        return release_tensors(cast(Tensor, matrix.weight) for matrix in matrices)

    def growth(self, matrix: Matrix, dtype: torch.dtype) -> int:
        return 0

    # In place, where the graphs look for them. A quantised model is never written to.
    def write_weights(self, matrix: Matrix, first: int, part: Weight) -> None:
        cast(Tensor, matrix.weight)[first : first + part.outputs].copy_(part.values())

    def write_bias(self, matrix: Matrix, first: int, part: Tensor) -> None:
        cast(Tensor, matrix.bias)[first : first + len(part)].copy_(part)

    def write_norm(self, norm: Norm, values: Tensor, is_bias: bool) -> None:
        cast(Tensor, norm.bias if is_bias else norm.weight).copy_(values)

    def write_vector(self, vector: Tensor, values: Tensor) -> None:
        vector.copy_(values)

    def _weight(self, parts: Sequence[Part]) -> Tensor | Packed:
        if packed := [Packed.of(part, self.dtype, self.device) for part in parts if isinstance(part, QuantisedWeight)]:
            return packed[0] if len(packed) == 1 else Packed.cat(packed)
        sizes = [part.outputs for part in parts]
        weight = torch.empty(sum(sizes), parts[0].inputs, dtype=self.dtype, device=self.device)
        for rows, part in zip(weight.split(sizes), parts, strict=True):
            rows.copy_(part.values())
        return weight


def _joining_key(part: Part) -> object:
    if isinstance(part, QuantisedWeight):
        return Format.of(part), None if part.order is None else part.order.tolist()
    return None


def _split_in_halves(matrix: Matrix) -> Sequence[Matrix]:
    if not isinstance(weight := matrix.weight, Joined):
        halves = slice(weight.shape[0] // 2), slice(weight.shape[0] // 2, None)
        parts = [Matrix(weight[half], None if matrix.bias is None else matrix.bias[half], False) for half in halves]
        matrix.weight, matrix.bias = (weight := Joined(parts)), None
    return weight.parts


def _stacked(matrices: Sequence[Matrix]) -> Matrix:
    runs = [list(run) for _, run in itertools.groupby(matrices, lambda matrix: matrix.format)]
    if len(runs) > 1:
        return Matrix(Joined(list(map(_stacked, runs)), by_experts=True), None, matrices[0].gated)
    own: list[Any] = [matrix.weight for matrix in matrices]
    weights = Packed.stack(own) if matrices[0].format else torch.stack(own)
    biases = None if matrices[0].bias is None else torch.stack([cast(Tensor, each.bias) for each in matrices])
    for index, matrix in enumerate(matrices):
        matrix.weight, matrix.bias = weights[index], None if biases is None else biases[index]
    return Matrix(weights, biases, matrices[0].gated)
