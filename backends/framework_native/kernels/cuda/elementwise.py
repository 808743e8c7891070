"""Kernels that scale a row, or norm some of its columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.weights import Norm

_BLOCK = 1024


def multiply(rows: Tensor, delta: Tensor | None, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """(rows + delta) * factors, which have one row or as many, and one column or as many."""
    output, width = torch.empty_like(rows, dtype=dtype), rows[0].numel()
    stride = factors.stride(0) if factors.dim() == 2 else 0
    _multiply[len(rows), triton.cdiv(width, _BLOCK)](
        rows, delta, factors, output, stride, factors.shape[-1] == 1, width, _BLOCK
    )
    return output


@triton.jit
def _multiply(
    rows: tl.tensor,
    delta: tl.tensor,
    factors: tl.tensor,
    output: tl.tensor,
    STRIDE: tl.constexpr,
    ONE_FACTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row * WIDTH + columns, columns < WIDTH
    value = tl.load(rows + places, mask=inside, other=0.0).to(tl.float32)
    if delta is not None:
        value += tl.load(delta + places, mask=inside, other=0.0).to(tl.float32)
    if ONE_FACTOR:
        value *= tl.load(factors + row * STRIDE).to(tl.float32)
    else:
        value *= tl.load(factors + row * STRIDE + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + places, value, mask=inside)


def norm_columns(rows: Tensor, norm: Norm, first: int, count: int) -> Tensor:
    """In place."""
    if norm.centered:
        raise NotImplementedError("on a GPU, part of a row takes only RMSNorm")
    size = len(norm.weight)
    block = triton.next_power_of_2(size)
    _norm_columns[len(rows), count](
        rows, norm.weight, norm.epsilon, rows.shape[1], first, size, block, num_warps=min(16, max(1, block // 256))
    )
    return rows


@triton.jit
def _norm_columns(
    rows: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    places, inside = (
        rows + tl.program_id(0).to(tl.int64) * WIDTH + FIRST + tl.program_id(1) * SIZE + columns,
        columns < SIZE,
    )
    value = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / SIZE + epsilon)
    tl.store(places, value * tl.load(weight + columns, mask=inside, other=0.0), mask=inside)
