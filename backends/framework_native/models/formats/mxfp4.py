"""MXFP4: four-bit floats, with a power of two for each 32."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from framework_native.kernels.quantised import QuantisedWeight
from framework_native.models.entry import Entry
from framework_native.models.formats.saved import Format, Grid, Saved, fields, powers_of_two
from framework_native.models.settings import Settings

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = (*_MAGNITUDES, *(-each for each in _MAGNITUDES))


def mxfp4(settings: Settings) -> Format:
    return Format("mxfp4", _stacks)


def _stacks(saved: Saved) -> Iterator[Entry]:
    """gpt-oss's experts, which in floats are stacked as [experts, inputs, outputs]."""
    for key in saved.stems("_blocks"):
        blocks = saved.take(f"{key}_blocks", ["uint8"], (None, None, None, GROUP // 2))
        experts, outputs, groups, _ = blocks.shape
        entry = mxfp4_entry(key, blocks, saved.take(f"{key}_scales", ["uint8"], (experts, outputs, groups)))
        yield replace(entry, shape=(experts, groups * GROUP, outputs), transposed=True)


def mxfp4_entry(key: str, codes: Entry, scales: Entry) -> Entry:
    *experts, outputs, groups = scales.shape
    grid = Grid(outputs, groups * GROUP, 1, GROUP)
    return grid.entry(key, functools.partial(_read, grid, codes, scales), 4, 1, *experts)


def _read(grid: Grid, codes: Entry, scales: Entry, *expert: int) -> QuantisedWeight:
    unpacked = fields(codes.read()[expert].flatten(1), 4)
    return grid.weight(codes.key, unpacked, 4, _LEVELS, powers_of_two(scales.read()[expert]))
