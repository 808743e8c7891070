"""Matmuls in which each row has one of several matrices: its LoRA adapter's, or its expert's.

The rows are grouped on the GPU, so a CUDA graph can replay it. As in `matmul`, no tile splits a sum.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.matmul import Tile, tile_activated, tile_sums
from framework_native.kernels.cuda.packed import Packed
from framework_native.kernels.cuda.restoring import kernel_arguments
from framework_native.kernels.operations import Activation

PLAIN_GROUPED_TILE = Tile(16, 64, 128, 4, 3)


class Groups(NamedTuple):
    order: Tensor  # the rows, group by group
    starts: Tensor  # where each group starts in `order`, then where the last one ends
    owners: Tensor  # of each row

    @classmethod
    def of(cls, owners: Tensor, count: int) -> "Groups":
        """Rows whose owner is not from 0 up to `count` are in no group."""
        ascending, order = owners.sort(stable=True)
        bounds = torch.arange(count + 1, dtype=owners.dtype, device=owners.device)
        return cls(order, torch.searchsorted(ascending, bounds, out_int32=True), owners)

    def part(self, first: int, count: int) -> "Groups":
        return Groups(self.order, self.starts[first : first + count + 1], self.owners - first)


def grouped_matmul(
    rows: Tensor,
    weights: Tensor | Packed,
    groups: Groups,
    result: Tensor,
    tile: Tile = PLAIN_GROUPED_TILE,
    activation: Activation = "none",
    *,
    add: bool = False,
    bias: Tensor | None = None,
    factors: Tensor | None = None,
    compile_only: bool = False,
) -> Tensor:
    """Sets or adds to the rows of `result` that are in a group, each times one of `factors`.

    `weights` is [group, outputs, inputs], and is gated if `result` is half as wide as that. If `result` has n times
    as many rows as `rows`, each of these is the input of n consecutive ones.
    """
    count, outputs, inputs = weights.shape
    if isinstance(weights, Packed) and weights.order is not None:
        orders = weights.order.index_select(0, groups.owners.clamp(0, count - 1)).view(len(rows), -1)
        rows = rows.gather(1, orders.long()).view(-1, inputs)
    row_tiles = min(len(result), len(result) // tile.rows + count)  # each group may end in one that is part filled
    _grouped_matmul.run(
        rows,
        *kernel_arguments(weights),
        bias,
        factors,
        result,
        groups.order,
        groups.starts,
        result.shape[1],
        inputs,
        ADD=add,
        COPIES=len(result) // len(rows),
        GROUPS=count,
        GROUP_BLOCK=triton.next_power_of_2(count),
        ACTIVATION=activation,
        GATED=result.shape[1] < outputs,
        **tile.settings(rows),
        grid=(row_tiles, triton.cdiv(outputs, tile.outputs)),
        warmup=compile_only,
    )
    return result


@triton.jit
def _grouped_matmul(
    rows: tl.tensor,
    weights: tl.tensor,
    packing: tl.tuple,
    bias: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    ADD: tl.constexpr,
    COPIES: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    tile, each = tl.program_id(0), tl.arange(0, GROUP_BLOCK)
    sizes = tl.load(starts + each + 1, mask=each < GROUPS, other=0) - tl.load(
        starts + each, mask=each < GROUPS, other=0
    )
    tiles = (sizes + TILE_ROWS - 1) // TILE_ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(earlier.to(tl.int32))
    if group >= GROUPS:
        return
    first_place = tl.load(starts + group) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS
    places = first_place + tl.arange(0, TILE_ROWS)[:, None]
    present = places < tl.load(starts + group + 1)
    own_rows = tl.load(order + places, mask=present, other=0)

    sources, column_tile = rows + own_rows // COPIES * inputs, tl.program_id(1)
    first = group.to(tl.int64) * (2 * width if GATED else width)
    sums = tile_sums(
        sources,
        present,
        weights,
        packing,
        bias,
        first,
        column_tile,
        width,
        inputs,
        GATED,
        TILE_OUTPUTS,
        TILE_INPUTS,
        EVEN,
    )
    values, columns = tile_activated(sums, column_tile, result.dtype.element_ty, ACTIVATION, GATED)
    targets, inside = result + own_rows * width + columns, present & (columns < width)
    if factors is not None:
        values *= tl.load(factors + own_rows, mask=present, other=0.0)
    if ADD:
        values += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(targets, values, mask=inside)
