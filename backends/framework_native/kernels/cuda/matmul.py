"""A matmul whose rows do not depend on the batch: no tile splits a sum. cuBLAS chooses its order by the row count."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.restoring import kernel_arguments, restored
from framework_native.kernels.cuda.rowwise import activated, gated_factor
from framework_native.kernels.cuda.weights import Joined, Matrix
from framework_native.kernels.operations import Activation

_BAND = tl.constexpr(8)  # tiles of rows that run together, and so find the weights in the L2 cache


class Tile(NamedTuple):
    rows: int
    outputs: int  # rows of the weight; with a gate, half of them are the gate's
    input_bytes: int  # of each row, in one turn of the loop
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.outputs}x{self.input_bytes}B w{self.warps} s{self.stages}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that it takes."""
        return self.stages * (self.rows + self.outputs) * self.input_bytes

    def settings(self, inputs: Tensor) -> dict[str, int]:
        """Widths are not constants of the kernels, so all of a model's matrices share one compilation."""
        tile_inputs = self.input_bytes // inputs.itemsize
        sizes = {"TILE_ROWS": self.rows, "TILE_OUTPUTS": self.outputs, "TILE_INPUTS": tile_inputs}
        return sizes | {"EVEN": inputs.shape[1] % tile_inputs == 0, "num_warps": self.warps, "num_stages": self.stages}


PLAIN_TILE = Tile(64, 64, 128, 4, 4)  # its bits are the ones that every other tile must give


def matmul(
    rows: Tensor,
    matrix: Matrix,
    result: Tensor,
    tile: Tile = PLAIN_TILE,
    activation: Activation | None = None,
    compile_only: bool = False,
) -> Tensor:
    """Fills `result`. With an activation, it has the bits that `rowwise.activate` would give afterwards."""
    weight, (outputs, inputs) = matrix.weight, matrix.weight.shape
    assert not isinstance(weight, Joined)
    if not isinstance(weight, Tensor) and weight.order is not None:
        rows = rows.index_select(1, weight.order)
    _matmul.run(
        rows,
        *kernel_arguments(weight),
        matrix.bias,
        result,
        len(rows),
        result.shape[1],
        inputs,
        ACTIVATION=activation or "none",
        GATED=matrix.gated and activation is not None,
        **tile.settings(rows),
        grid=(triton.cdiv(len(rows), tile.rows) * triton.cdiv(outputs, tile.outputs),),
        warmup=compile_only,
    )
    return result


@triton.jit(do_not_specialize=["count"])
def _matmul(
    rows: tl.tensor,
    weight: tl.tensor,
    packing: tl.tuple,
    bias: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    band_size = _BAND * tl.cdiv(width, TILE_OUTPUTS // 2 if GATED else TILE_OUTPUTS)
    band_start, within = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(count, TILE_ROWS) - band_start, _BAND)
    own_rows = ((band_start + within % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    present, column_tile = own_rows < count, within // height

    sources = rows + own_rows * inputs
    sums = tile_sums(
        sources, present, weight, packing, bias, 0, column_tile, width, inputs, GATED, TILE_OUTPUTS, TILE_INPUTS, EVEN
    )
    values, columns = tile_activated(sums, column_tile, result.dtype.element_ty, ACTIVATION, GATED)
    tl.store(result + own_rows * width + columns, values, mask=present & (columns < width))


@triton.jit
def tile_sums(
    rows: tl.tensor,
    present: tl.tensor,
    weight: tl.tensor,
    packing: tl.tuple,
    bias: tl.tensor,
    first_output: tl.tensor,
    column_tile: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """`rows` points to the start of each. With a gate, the columns alternate between the gate and what it scales."""
    own = column_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    exists, steps = own < (2 * width if GATED else width), tl.arange(0, TILE_INPUTS)
    if GATED:
        own = own // 2 + own % 2 * width
    own = first_output + own.to(tl.int64)
    sums = tl.full([rows.shape[0], TILE_OUTPUTS], 0, tl.float32)
    for first in range(0, inputs, TILE_INPUTS):
        left_inside, right_inside = present, exists[None, :]
        if not EVEN:
            left_inside = left_inside & (first + steps < inputs)[None, :]
            right_inside = right_inside & (first + steps < inputs)[:, None]
        left = tl.load(rows + steps[None, :] + first, mask=left_inside, other=0.0)
        if weight.dtype.element_ty != tl.uint8:  # Triton 3.6 cannot compare `packing` with None
            right = tl.load(weight + own[None, :] * inputs + steps[:, None] + first, mask=right_inside, other=0.0)
        else:
            values = restored(weight, packing, own[:, None], exists[:, None], first, inputs, TILE_INPUTS, EVEN)
            right = tl.trans(values.to(left.dtype))
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + own, mask=exists, other=0.0).to(tl.float32)[None, :]
    return sums


@triton.jit
def tile_activated(
    sums: tl.tensor, column_tile: tl.tensor, DTYPE: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the values, and their columns in the result."""
    if GATED or ACTIVATION != "none":
        # A batch with LoRA adapters stores the sums before it activates them, and its other rows must not notice.
        sums = sums.to(DTYPE).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        values = activated(gate, ACTIVATION) * gated_factor(up, ACTIVATION)
    else:
        values = activated(sums, ACTIVATION)
    return values, column_tile * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
