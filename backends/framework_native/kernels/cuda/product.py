"""A matrix product whose rows do not depend on the batch. cuBLAS picks its way of summing by the number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.weights import Matrix


class Tile(NamedTuple):
    most_rows: float  # in the batches that it serves
    rows: int
    outputs: int
    warps: int
    stages: int


# Few rows need narrow tiles to keep every multiprocessor reading. All have 64 rows or more, so that they use the same
# tensor-core instructions, and none splits a sum.
TILES = (Tile(64, 64, 32, 4, 6), Tile(512, 64, 128, 4, 4), Tile(float("inf"), 128, 128, 8, 3))
_INPUT_BYTES = 128  # of each row, in one turn of the loop
_BAND = 8  # tiles of rows that run together, and so find the weights in the cache


@dataclass(frozen=True)
class Product:
    tiles: Sequence[Tile] = TILES

    def __call__(self, rows: Tensor, matrix: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        outputs, inputs = matrix.weight.shape
        tile = next((tile for tile in self.tiles if len(rows) <= tile.most_rows), self.tiles[-1])
        result = rows.new_empty(len(rows), outputs, dtype=dtype)
        _product[triton.cdiv(len(rows), tile.rows) * triton.cdiv(outputs, tile.outputs),](
            rows,
            matrix.weight,
            matrix.bias,
            result,
            len(rows),
            outputs,
            inputs,
            tile.rows,
            tile.outputs,
            _INPUT_BYTES // rows.itemsize,
            _BAND,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return result


def tiles_agree(device: torch.device, dtype: torch.dtype) -> bool:
    """NVIDIA does not promise that tiles of different shapes round alike, so each GPU is asked."""
    noise = torch.randn(128, 512, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    rows = noise.to(device, dtype)
    first, *others = (Product([tile])(rows, Matrix(rows, None, False), torch.float32) for tile in TILES)
    return all(torch.equal(first, other) for other in others)


@triton.jit(do_not_specialize=["count"])
def _product(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    band_size: tl.constexpr = BAND * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    band_start, within = tl.program_id(0) // band_size * BAND, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(count, TILE_ROWS) - band_start, BAND)
    own_rows = ((band_start + within % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    outputs = (within // height * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[None, :]
    inputs = tl.arange(0, TILE_INPUTS)

    left, right = rows + own_rows * INPUTS + inputs[None, :], weight + outputs * INPUTS + inputs[:, None]
    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        left_inside, right_inside = own_rows < count, outputs < OUTPUTS
        if INPUTS % TILE_INPUTS != 0:
            left_inside = left_inside & (first + inputs < INPUTS)[None, :]
            right_inside = right_inside & (first + inputs < INPUTS)[:, None]
        sums = tl.dot(
            tl.load(left + first, mask=left_inside, other=0.0),
            tl.load(right + first, mask=right_inside, other=0.0),
            sums,
            input_precision="ieee",
        )
    if bias is not None:
        sums += tl.load(bias + outputs, mask=outputs < OUTPUTS, other=0.0).to(tl.float32)
    tl.store(result + own_rows * OUTPUTS + outputs, sums, mask=(own_rows < count) & (outputs < OUTPUTS))
