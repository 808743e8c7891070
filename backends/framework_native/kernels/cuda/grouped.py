"""Products in which each row has one of several matrices: its adapter's, or its expert's.

The rows are grouped on the GPU, so a graph can replay it. One tile shape serves, so no row depends on the batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS = 16
_TILE_OUTPUTS = 64
_INPUT_BYTES = 128  # of each row, in one turn of the loop


class Groups(NamedTuple):
    order: Tensor  # the rows, group by group
    starts: Tensor  # where each group starts in `order`, then where the last one ends

    @classmethod
    def of(cls, owners: Tensor, count: int) -> "Groups":
        """Rows whose owner is not from 0 up to `count` are in no group."""
        ascending, order = owners.sort(stable=True)
        bounds = torch.arange(count + 1, dtype=owners.dtype, device=owners.device)
        return cls(order, torch.searchsorted(ascending, bounds, out_int32=True))


def grouped_product(
    rows: Tensor,
    weights: Tensor,
    groups: Groups,
    result: Tensor,
    *,
    add: bool = False,
    copies: int = 1,
    factors: Tensor | None = None,
) -> Tensor:
    """Sets or adds to the rows of `result` that are in a group. `weights` is [group, outputs, inputs].

    Each of `rows` is the input of `copies` consecutive rows of the result, which each have one of `factors`.
    """
    count, outputs, inputs = weights.shape
    tiles = min(len(result), len(result) // _TILE_ROWS + count)  # each group may end in one that is part filled
    _grouped_product[tiles, triton.cdiv(outputs, _TILE_OUTPUTS)](
        rows,
        weights,
        factors,
        result,
        *groups,
        add,
        copies,
        count,
        triton.next_power_of_2(count),
        outputs,
        inputs,
        _TILE_ROWS,
        _TILE_OUTPUTS,
        _INPUT_BYTES // rows.itemsize,
    )
    return result


@triton.jit
def _grouped_product(
    rows: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    ADD: tl.constexpr,
    COPIES: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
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
    outputs, inputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :], tl.arange(0, TILE_INPUTS)

    left = rows + own_rows // COPIES * INPUTS + inputs[None, :]
    right = weights + (group.to(tl.int64) * OUTPUTS + outputs) * INPUTS + inputs[:, None]
    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        sums = tl.dot(
            tl.load(left + first, mask=present & (first + inputs < INPUTS)[None, :], other=0.0),
            tl.load(right + first, mask=(outputs < OUTPUTS) & (first + inputs < INPUTS)[:, None], other=0.0),
            sums,
            input_precision="ieee",
        )
    targets, inside = result + own_rows * OUTPUTS + outputs, present & (outputs < OUTPUTS)
    if factors is not None:
        sums *= tl.load(factors + own_rows, mask=present, other=0.0)
    if ADD:
        sums += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(targets, sums, mask=inside)
