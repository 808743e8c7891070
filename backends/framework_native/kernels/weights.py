"""How a model's weights reach the kernels, which keep them in a layout of their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

Matrix: TypeAlias = Any
Stack: TypeAlias = Any
Norm: TypeAlias = Any

INT8_BLOCK = 32  # with int8, this many consecutive inputs share a scale, in each output's weights and in each row


class LoraDelta(NamedTuple):
    """What an adapter adds to a matrix's product, before any activation: rows @ down.T @ up.T. Both are float32."""

    matrix: Matrix
    down: torch.Tensor  # [ranks, inputs]
    up: torch.Tensor  # [outputs of all the parts, ranks]


class Kernels(Protocol):
    """Puts a model's weights into the kernels' layout."""

    def matrix(self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False) -> Matrix:
        """Copies [outputs, inputs] tensors, one after another. A gated matrix has two: the gate, then up."""

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        """Experts' matrices, of one shape and with no bias. Each can still be written to."""

    def norm(self, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, centered: bool) -> Norm:
        """LayerNorm if `centered`, otherwise RMSNorm."""

    def growth(self, matrix: Matrix, dtype: torch.dtype) -> int:
        """How many more bytes of the host's memory the matrix takes once weights of this dtype are written to it."""

    def write_weights(self, matrix: Matrix, first: int, part: torch.Tensor) -> None:
        """Replaces the outputs from `first` on, counted over all the parts. It rounds only where `matrix` would."""

    def write_bias(self, matrix: Matrix, first: int, part: torch.Tensor) -> None: ...

    def write_norm(self, norm: Norm, values: torch.Tensor, is_bias: bool) -> None: ...
