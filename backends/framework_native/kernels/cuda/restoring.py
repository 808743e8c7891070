"""Restores packed weights in registers, to `QuantisedWeight.values` rounded once to the engine's dtype."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.packed import PLANES, Packed
from framework_native.kernels.quantised import SUPERGROUP

_SUPERGROUP = tl.constexpr(SUPERGROUP)
_LOOKUP_BLOCK = 512


class Packing(NamedTuple):
    """What a kernel needs besides the low plane, which it gets in place of the weights."""

    LEVELS: Any
    LOW_BITS: Any
    HIGH_BITS: Any
    GROUP: Any  # 0 for whole rows
    ZERO: Any
    low_bytes: int  # of a row; as arguments, so that Triton learns their alignment
    high_bytes: int
    groups: int
    table: Tensor | None
    scales: Tensor
    high: Tensor | None = None
    outer_scales: Tensor | None = None
    zeros: Tensor | None = None
    minima: Tensor | None = None
    outer_minima: Tensor | None = None


def kernel_arguments(weight: Tensor | Packed) -> tuple[Tensor, Packing | None]:
    if isinstance(weight, Tensor):
        return weight, None
    kind, arrays = weight.format, dict(weight.arrays)
    levels = kind.levels if isinstance(kind.levels, str) else "table"
    low, (low_bits, high_bits) = arrays.pop("low"), PLANES[kind.bits]
    return low, Packing(
        LEVELS=tl.constexpr(levels),
        LOW_BITS=tl.constexpr(low_bits),
        HIGH_BITS=tl.constexpr(high_bits),
        GROUP=tl.constexpr(kind.group_size or 0),
        ZERO=tl.constexpr(kind.zero or 0),
        low_bytes=low.shape[-1],
        high_bytes=arrays["high"].shape[-1] if high_bits else 0,
        groups=arrays["scales"].shape[-1],
        table=weight.table,
        **arrays,
    )


@triton.jit
def restored(
    low: tl.tensor,
    packing: tl.tuple,
    own: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    COUNT: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """In float32, `COUNT` inputs from `first` on, for the column of outputs `own`. Past the end they are finite."""
    codes = _plane(low, packing.low_bytes, own, exists, first, packing.LOW_BITS, COUNT, EVEN)
    if packing.high is not None:
        high = _plane(packing.high, packing.high_bytes, own, exists, first, packing.HIGH_BITS, COUNT, EVEN)
        codes |= high << packing.LOW_BITS

    # A run of inputs lies within one group, so its numbers are loaded once.
    RUN: tl.constexpr = (packing.GROUP | COUNT) & -(packing.GROUP | COUNT)
    starts = first + RUN * tl.arange(0, COUNT // RUN)[None, :]
    inside = exists if EVEN else exists & (starts < inputs)
    places = own * packing.groups + (starts // packing.GROUP if packing.GROUP else starts * 0)
    outer_places = own * (inputs // _SUPERGROUP) + starts // _SUPERGROUP

    if packing.LEVELS == "integer":
        zeros = packing.ZERO
        if packing.zeros is not None:
            zeros = _spread(tl.load(packing.zeros + places, mask=inside, other=0).to(tl.float32), RUN)
        # These are the bits of 2 ** 23 + code, which saves a slow conversion.
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + 8388608.0)
    elif packing.LEVELS == "e4m3" and tl.target_info.cuda_capability_geq(8, 9):
        levels = codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # a load for each weight would be pipelined, and spill
        table = tl.load(packing.table + tl.arange(0, 256 if packing.LEVELS == "e4m3" else 16))
        levels = tl.reshape(tl.gather(table, tl.reshape(codes, [codes.numel]), 0), codes.shape)

    scales = _spread(_factors(packing.scales, packing.outer_scales, places, outer_places, inside), RUN)
    if packing.minima is not None:  # written out, or the compiler might fuse it in only some tiles
        minima = _factors(packing.minima, packing.outer_minima, places, outer_places, inside)
        values = tl.fma(levels, scales, _spread(-minima, RUN))
    else:
        values = levels * scales
    return values


@triton.jit
def _plane(
    plane: tl.tensor,
    row_bytes: tl.tensor,
    own: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    BITS: tl.constexpr,
    COUNT: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    BYTES: tl.constexpr = COUNT * BITS // 8
    places = first // COUNT * BYTES + tl.arange(0, BYTES)[None, :]
    inside = exists if EVEN else exists & (places < row_bytes)
    fields = tl.load(plane + own * row_bytes + places, mask=inside, other=0).to(tl.int32)
    if BITS <= 4:
        fields = _halved(fields, 4)
    if BITS <= 2:
        fields = _halved(fields, 2)
    if BITS == 1:
        fields = _halved(fields, 1)
    return fields


@triton.jit
def _halved(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.join(fields & (1 << BITS) - 1, fields >> BITS), [fields.shape[0], 2 * fields.shape[1]])


@triton.jit
def _factors(
    inner: tl.tensor, outer: tl.tensor, places: tl.tensor, outer_places: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    factors = tl.load(inner + places, mask=inside, other=0.0).to(tl.float32)
    if outer is not None:
        factors *= tl.load(outer + outer_places, mask=inside, other=0.0).to(tl.float32)
    return factors


@triton.jit
def _spread(numbers: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    repeated = tl.broadcast_to(numbers[:, :, None], [numbers.shape[0], numbers.shape[1], RUN])
    return tl.reshape(repeated, [numbers.shape[0], numbers.shape[1] * RUN])


def look_up(table: Tensor | Packed, ids: Tensor) -> Tensor:
    """The rows of an embedding."""
    if isinstance(table, Tensor):
        return table.index_select(0, ids)
    rows = ids.new_empty(len(ids), table.inputs, dtype=table.dtype)
    grid = len(ids), triton.cdiv(table.inputs, _LOOKUP_BLOCK)
    _look_up[grid](*kernel_arguments(table), table.order, ids, rows, table.inputs, _LOOKUP_BLOCK)
    return rows


@triton.jit
def _look_up(
    low: tl.tensor,
    packing: tl.tuple,
    order: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)[:, None], tl.program_id(1) * BLOCK
    own = tl.load(ids + row).to(tl.int64)
    values = restored(low, packing, own, own >= 0, first, inputs, BLOCK, False)
    columns = first + tl.arange(0, BLOCK)[None, :]
    inside = columns < inputs
    if order is not None:
        columns = tl.load(order + columns, mask=inside, other=0)
    tl.store(rows + row * inputs + columns, values, mask=inside)
