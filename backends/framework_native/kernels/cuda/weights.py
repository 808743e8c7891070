"""A model's weights on the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from framework_native.kernels.weights import Weight, release_tensors


@dataclass(eq=False)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    gated: bool
    stack: "Matrix | None" = None  # of which it is a view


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

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, gated: bool = False) -> Matrix:
        sizes = [part.outputs for part in parts]
        weight = torch.empty(sum(sizes), parts[0].inputs, dtype=self.dtype, device=self.device)
        for rows, part in zip(weight.split(sizes), parts, strict=True):
            rows.copy_(part.values())
        return Matrix(weight, None if bias is None else bias.to(self.device, self.dtype, copy=True), gated)

    def stack(self, matrices: Sequence[Matrix]) -> Matrix:
        """Its weight is [expert, outputs, inputs], and the matrices become views of that."""
        weights = torch.stack([matrix.weight for matrix in matrices])
        for matrix, own in zip(matrices, weights, strict=True):
            matrix.weight = own
        biases = None if matrices[0].bias is None else torch.stack([cast(Tensor, each.bias) for each in matrices])
        if biases is not None:
            for matrix, own in zip(matrices, biases, strict=True):
                matrix.bias = own
        stack = Matrix(weights, biases, matrices[0].gated)
        for matrix in matrices:
            matrix.stack = stack
        return stack

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> Norm:
        return Norm(self.vector(weight), None if bias is None else self.vector(bias), epsilon, centered)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def release(self, matrices: Sequence[Matrix]) -> Callable[[], None]:
        return release_tensors(matrix.weight for matrix in matrices)

    def growth(self, matrix: Matrix, dtype: torch.dtype) -> int:
        return 0

    # In place, where the graphs look for them.
    def write_weights(self, matrix: Matrix, first: int, part: Weight) -> None:
        matrix.weight[first : first + part.outputs].copy_(part.values())

    def write_bias(self, matrix: Matrix, first: int, part: Tensor) -> None:
        cast(Tensor, matrix.bias)[first : first + len(part)].copy_(part)

    def write_norm(self, norm: Norm, values: Tensor, is_bias: bool) -> None:
        cast(Tensor, norm.bias if is_bias else norm.weight).copy_(values)

    def write_vector(self, vector: Tensor, values: Tensor) -> None:
        vector.copy_(values)
