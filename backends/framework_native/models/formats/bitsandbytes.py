"""bitsandbytes: NF4 and FP4, whose scales may be quantised in turn, and LLM.int8()."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from pydantic import BaseModel, PositiveInt, ValidationError

from framework_native.kernels.quantised import QuantisedWeight
from framework_native.models.entry import Entry
from framework_native.models.formats.saved import BY_CHANNEL, FLOATS, Format, Grid, Saved, damaged, fields
from framework_native.models.settings import Settings

_MOST_STATE_BYTES = 4096


class _State(BaseModel):
    """A four-bit matrix's settings, which are saved as JSON in a tensor."""

    shape: tuple[PositiveInt, PositiveInt]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0.0


class _Table(NamedTuple):
    """Codes that stand for entries of a table, with a scale for each block of them."""

    codes: Entry
    levels: Entry
    scales: Entry


def bitsandbytes(settings: Settings) -> Format:
    if settings.take("load_in_8bit", False):
        return Format("bitsandbytes int8", _eight_bit_entries, ("activations",))
    if (kind := settings.take("bnb_4bit_quant_type", "fp4")) not in ("nf4", "fp4"):
        settings.refuse("bnb_4bit_quant_type", kind)
    return Format(f"bitsandbytes {kind}", functools.partial(_four_bit_entries, f".quant_state.bitsandbytes__{kind}"))


def _four_bit_entries(ending: str, saved: Saved) -> Iterator[Entry]:
    for key in saved.stems(".quant_map"):
        state = _read_state(saved.take(key + ending, ["uint8"], (None,)))
        (outputs, inputs), count = state.shape, math.prod(state.shape)
        blocks, nested = -(-count // state.blocksize), None
        codes = saved.take(key, ["uint8", *FLOATS])  # for FSDP, the same bytes pass for floats
        size = math.prod(codes.shape) * (codes.dtype.itemsize if isinstance(codes.dtype, torch.dtype) else 1)
        if size != -(-count // 2):
            raise damaged(key, f"has {size} bytes, for {count} weights of four bits")
        scales = saved.take(f"{key}.absmax", ["uint8" if state.nested_blocksize else "float32"], (blocks,))
        if state.nested_blocksize:
            nested = _Table(
                scales,
                saved.take(f"{key}.nested_quant_map", ["float32"], (256,)),
                saved.take(f"{key}.nested_absmax", ["float32"], (-(-blocks // state.nested_blocksize),)),
            )
        table = _Table(codes, saved.take(f"{key}.quant_map", ["float32"], (16,)), scales)
        # Blocks run on from one row into the next, so groups are the pieces that lie within both.
        grid = Grid(outputs, inputs, 1, math.gcd(inputs, state.blocksize))
        yield grid.entry(key, functools.partial(_read_four_bits, grid, state, table, nested), 4, 4)


def _read_state(entry: Entry) -> _State:
    try:
        return _State.model_validate_json(entry.read()[:_MOST_STATE_BYTES].numpy().tobytes())
    except ValidationError:
        raise damaged(entry.key, "does not describe a matrix") from None


def _read_four_bits(grid: Grid, state: _State, table: _Table, nested: _Table | None) -> QuantisedWeight:
    count, scales, levels = grid.outputs * grid.inputs, table.scales.read(), table.levels.read()
    if not levels.isfinite().all():
        raise damaged(table.levels.key, "has a level that is not a finite number")
    if nested and state.nested_blocksize:
        outer = nested.scales.read()[torch.arange(len(scales)) // state.nested_blocksize]
        scales = nested.levels.read()[scales.int()] * outer + state.nested_offset
    scales = scales[torch.arange(0, count, grid.width) // state.blocksize]
    codes = fields(table.codes.read().flatten(), 4, high_first=True)[:count].view(grid.outputs, grid.inputs)
    return grid.weight(table.codes.key, codes, 4, tuple(levels.tolist()), scales)


def _eight_bit_entries(saved: Saved) -> Iterator[Entry]:
    for module in saved.stems(".SCB"):
        weight = saved.take(f"{module}.weight", ["int8"], (None, None))
        largest = saved.take(f"{module}.SCB", FLOATS, weight.shape[:1])
        if f"{module}.weight_format" in saved.left and saved.take(f"{module}.weight_format", ["uint8"], ()).read():
            raise damaged(weight.key, "is in a GPU's tiled layout; save it again with a newer bitsandbytes")
        grid = Grid.of(weight.shape[0], weight.shape[1], BY_CHANNEL)
        yield grid.entry(weight.key, functools.partial(_read_eight_bits, grid, weight, largest), 8, 4)


def _read_eight_bits(grid: Grid, weight: Entry, largest: Entry) -> QuantisedWeight:
    codes = weight.read().view(torch.uint8) ^ 128
    return grid.weight(weight.key, codes, 8, "integer", largest.read().float() / 127, 128)
