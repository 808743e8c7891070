"""FP8 (E4M3) weights, with a scale for each block, output or tensor."""

import functools
from collections.abc import Iterator, Sequence

import torch

from framework_native.kernels.quantised import QuantisedWeight
from framework_native.models.entry import Entry
from framework_native.models.formats.saved import (
    BY_CHANNEL,
    BY_TENSOR,
    FLOATS,
    Block,
    Format,
    Grid,
    Saved,
    damaged,
    dtype_name,
    powers_of_two,
    scale_bytes,
)
from framework_native.models.settings import Settings

E4M3 = "float8_e4m3fn"


def fp8(settings: Settings) -> Format:
    settings.expect("fmt", "e4m3")
    settings.expect("expert_dtype", "fp8")
    blocks = [BY_TENSOR, BY_CHANNEL]
    if (block := settings.take("weight_block_size", None)) is not None:
        blocks.append(read_block(settings, "weight_block_size", block))
    cache = ("KV cache",) if settings.take("kv_cache_scheme", None) else ()
    return Format("fp8", functools.partial(_entries, blocks), ("activations", *cache))


def read_block(settings: Settings, name: str, sides: object) -> Block:
    if not (isinstance(sides, list) and len(sides) == 2 and all(type(each) is int and each > 0 for each in sides)):
        settings.refuse(name, sides)
    return sides[0], sides[1]


def _entries(blocks: Sequence[Block], saved: Saved) -> Iterator[Entry]:
    saved.drop_activation_scales()
    for key in [key for key, entry in saved.left.items() if dtype_name(entry) == E4M3]:
        # Both multiply the weights, whatever the first one's name says.
        name = f"{key}_scale" if f"{key}_scale" in saved.left else f"{key}_scale_inv"
        yield fp8_entry(saved, key, name, blocks)


def fp8_entry(saved: Saved, key: str, scales_key: str, blocks: Sequence[Block]) -> Entry:
    """Of a matrix, or of a stack with one for each expert."""
    weight, scales = saved.take(key, [E4M3]), saved.take(scales_key, [*FLOATS, "float8_e8m0fnu", "uint8"])
    if len(weight.shape) not in (2, 3):
        raise damaged(key, f"is {weight.shape}, and only matrices are quantised")
    *experts, outputs, inputs = weight.shape
    if list(scales.shape[: len(experts)]) != experts:
        raise damaged(scales_key, f"is {scales.shape}, for {experts[0]} experts")
    grid = Grid.find(key, scales.shape[len(experts) :], outputs, inputs, blocks)
    return grid.entry(key, functools.partial(_read, grid, weight, scales), 8, scale_bytes(scales), *experts)


def _read(grid: Grid, weight: Entry, scales: Entry, *expert: int) -> QuantisedWeight:
    codes, factors = weight.read()[expert].view(torch.uint8), scales.read()[expert]
    if (codes & 0x7F).max() == 0x7F:
        raise damaged(weight.key, "has a weight that is not a number")
    return grid.weight(weight.key, codes, 8, "e4m3", powers_of_two(factors) if factors.itemsize == 1 else factors)
