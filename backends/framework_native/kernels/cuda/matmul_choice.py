"""Runs each of a model's matmuls on the kernel that tuning chose for its shape and number of rows."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from framework_native.kernels.cuda import rowwise
from framework_native.kernels.cuda.grouped import PLAIN_GROUPED_TILE, Groups, grouped_matmul
from framework_native.kernels.cuda.matmul import PLAIN_TILE, Tile, matmul
from framework_native.kernels.cuda.packed import Format
from framework_native.kernels.cuda.weights import Joined, Matrix
from framework_native.kernels.operations import Activation

Kernel: TypeAlias = Tile | Literal["cublas"]
Choices: TypeAlias = list[tuple[int, Kernel]]  # each serves up to so many rows of results, and the last all the rest


class MatmulShape(NamedTuple):
    """All that decides which kernel is compiled and which is fastest, but for the number of rows."""

    weight: tuple[int, ...]  # [outputs, inputs], or [experts, outputs, inputs]
    bias: bool = False
    gated: bool = False
    activation: Activation | None = None
    in_float32: bool = False  # the result, whatever the inputs are
    copies: int = 1  # how many experts each input row goes to
    scaled: bool = False  # each row of the result, by its expert's weight
    format: Format | None = None  # of quantised weights

    def __str__(self) -> str:
        notes = {"bias": self.bias, "gated": self.gated, "float32": self.in_float32, "scaled": self.scaled}
        words = [*(word for word, holds in notes.items() if holds), *filter(None, [self.activation])]
        return " ".join(["x".join(map(str, self.weight)), *([str(self.format)] if self.format else []), *words])

    @property
    def is_grouped(self) -> bool:
        return len(self.weight) == 3

    @property
    def plain_tile(self) -> Tile:
        return PLAIN_GROUPED_TILE if self.is_grouped else PLAIN_TILE

    def new_result(self, rows: Tensor) -> Tensor:
        dtype = torch.float32 if self.in_float32 else None
        return rows.new_empty(len(rows) * self.copies, self.weight[-2] // (1 + self.gated), dtype=dtype)


class MatmulUse(NamedTuple):
    matrix: Matrix
    rows_per_token: int  # of the result


def run_dense(kernel: Kernel, shape: MatmulShape, rows: Tensor, matrix: Matrix, compile_only: bool = False) -> Tensor:
    if isinstance(kernel, Tile):
        return matmul(rows, matrix, shape.new_result(rows), kernel, shape.activation, compile_only)
    assert isinstance(matrix.weight, Tensor)
    result = functional.linear(rows, matrix.weight, matrix.bias)
    return result if shape.activation is None else rowwise.activate(result, shape.activation, shape.gated)


@dataclass
class Matmuls:
    may_use_cublas: bool
    choices: dict[MatmulShape, Choices] = field(default_factory=dict)
    survey: dict[MatmulShape, MatmulUse] | None = None  # while it is set, it notes every shape that runs

    def linear(
        self, rows: Tensor, matrix: Matrix, activation: Activation | None = None, in_float32: bool = False
    ) -> Tensor:
        """Without an activation, a gated matrix gives both of its halves."""
        gated = matrix.gated and activation is not None
        if isinstance(matrix.weight, Joined):
            result = torch.cat([self.linear(rows, part, None, in_float32) for part in matrix.weight.parts], dim=1)
            return result if activation is None else rowwise.activate(result, activation, gated)
        has_bias = matrix.bias is not None
        shape = MatmulShape(matrix.weight.shape, has_bias, gated, activation, in_float32, format=matrix.format)
        if self.survey is not None and activation is not None:  # as it runs before a LoRA delta
            self.survey.setdefault(shape._replace(gated=False, activation=None), MatmulUse(matrix, len(rows)))
        return run_dense(self._kernel(shape, matrix, len(rows)), shape, rows, matrix)

    def grouped(
        self,
        rows: Tensor,
        stack: Matrix,
        groups: Groups,
        result: Tensor,
        activation: Activation = "none",
        factors: Tensor | None = None,
    ) -> Tensor:
        if isinstance(stack.weight, Joined):
            return self._grouped_in_parts(rows, stack.weight, groups, result, activation, factors)
        shape = MatmulShape(
            stack.weight.shape,
            bias=stack.bias is not None,
            gated=stack.gated,
            activation=None if activation == "none" else activation,
            copies=len(result) // len(rows),
            scaled=factors is not None,
            format=stack.format,
        )
        tile = self._kernel(shape, stack, len(result))
        assert isinstance(tile, Tile)
        return grouped_matmul(rows, stack.weight, groups, result, tile, activation, bias=stack.bias, factors=factors)

    def cublas_serves(self, shape: MatmulShape) -> bool:
        return self.may_use_cublas and not (shape.is_grouped or shape.in_float32 or shape.format)

    def details(self) -> dict[str, object]:
        """For `info`."""
        described = {
            str(shape): {f"{rows} rows": str(kernel) for rows, kernel in choices}
            for shape, choices in self.choices.items()
        }
        chosen = [kernel for choices in self.choices.values() for _, kernel in choices]
        uses_cublas = "cublas" in chosen if chosen else self.may_use_cublas
        return {"products": "cublas" if uses_cublas else "triton", "matmuls": described}

    def _grouped_in_parts(
        self,
        rows: Tensor,
        stack: Joined,
        groups: Groups,
        result: Tensor,
        activation: Activation,
        factors: Tensor | None,
    ) -> Tensor:
        if stack.by_experts:
            first = 0
            for part in stack.parts:
                self.grouped(rows, part, groups.part(first, part.weight.shape[0]), result, activation, factors)
                first += part.weight.shape[0]
            return result
        halves = [self.grouped(rows, half, groups, torch.empty_like(result)) for half in stack.parts]
        return result.copy_(rowwise.activate(torch.cat(halves, dim=1), activation, gated=True))

    def _kernel(self, shape: MatmulShape, matrix: Matrix, rows: int) -> Kernel:
        if choices := self.choices.get(shape):
            return next((kernel for most, kernel in choices if rows <= most), choices[-1][1])
        if self.survey is not None:
            self.survey.setdefault(shape, MatmulUse(matrix, rows))
        return "cublas" if self.cublas_serves(shape) else shape.plain_tile
