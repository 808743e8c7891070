"""How a model's weights reach the kernels, which keep them in a layout of their own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch

from framework import LoadError
from framework_native.kernels.quantised import QuantisedWeight

Matrix: TypeAlias = Any
Stack: TypeAlias = Any
Norm: TypeAlias = Any
Vector: TypeAlias = Any

WeightFormat: TypeAlias = Literal["float32", "float16", "bfloat16"]
_FORMATS: dict[torch.dtype, WeightFormat] = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}

INT8_BLOCK = 32  # with int8, this many consecutive inputs share a scale, in each output's weights and in each row


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix, [outputs, inputs], as its checkpoint stores it. Kernels choose their layout by its format."""

    format: WeightFormat
    data: torch.Tensor  # a view of the checkpoint, which kernels must not keep
    was_quantised: bool = False  # then it is float32, and the CPU's kernels do not round it

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Weight":
        return cls(_FORMATS[tensor.dtype], tensor)

    @property
    def outputs(self) -> int:
        return self.data.shape[0]

    @property
    def inputs(self) -> int:
        return self.data.shape[1]

    def part(self, outputs: range, inputs: range) -> "Weight":
        return replace(self, data=self.data[outputs.start : outputs.stop, inputs.start : inputs.stop])

    def values(self) -> torch.Tensor:
        """Exact, as floating-point numbers, for kernels that do not keep this format."""
        return self.data


Part: TypeAlias = Weight | QuantisedWeight  # some of a matrix's outputs; one matrix's parts may differ in format


class LoraDelta(NamedTuple):
    """What an adapter adds to a matmul, before any activation: rows @ down.T @ up.T. Both are float32."""

    matrix: Matrix
    down: torch.Tensor  # [ranks, inputs]
    up: torch.Tensor  # [outputs of all the parts, ranks]


def release_tensors(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """`Kernels.release`, for weights that torch holds. They keep their shapes, and views of them stay valid."""
    storages = {(storage := each.untyped_storage()).data_ptr(): (storage, storage.nbytes()) for each in tensors}

    def empty() -> None:
        for storage, _ in storages.values():
            storage.resize_(0)

    def restore() -> None:
        try:
            for storage, size in storages.values():
                storage.resize_(size)
        except RuntimeError as error:
            empty()
            raise LoadError("there is too little free memory for the weights; free some and update again") from error

    empty()
    return restore


class Kernels(Protocol):
    """Puts a model's weights into the kernels' layout."""

    def matrix(self, parts: Sequence[Part], bias: torch.Tensor | None = None, gated: bool = False) -> Matrix:
        """Copies the parts, whose outputs follow one another. A gated matrix has two: the gate, then up."""

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        """Experts' or heads' matrices, of one shape. Each can still be written to."""

    def norm(self, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, centered: bool) -> Norm:
        """LayerNorm if `centered`, otherwise RMSNorm."""

    def vector(self, values: torch.Tensor) -> Vector:
        """Copies a small tensor of one dimension, in float32."""

    def growth(self, matrix: Matrix, dtype: torch.dtype) -> int:
        """How many more bytes of the host's memory the matrix takes once weights of this dtype are written to it."""

    def release(self, matrices: Sequence[Matrix]) -> Callable[[], None]:
        """Gives their weights' memory back. Returns what takes it again, after which every weight must be written."""

    def write_weights(self, matrix: Matrix, first: int, part: Weight) -> None:
        """Replaces the outputs from `first` on, counted over all the parts. It rounds only where `matrix` would."""

    def write_bias(self, matrix: Matrix, first: int, part: torch.Tensor) -> None: ...

    def write_norm(self, norm: Norm, values: torch.Tensor, is_bias: bool) -> None: ...

    def write_vector(self, vector: Vector, values: torch.Tensor) -> None: ...
