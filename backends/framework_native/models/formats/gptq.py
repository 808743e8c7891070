"""GPTQ and AWQ, which pack integers into words: the first along a matrix's inputs, the second along its outputs."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from framework import LoadError
from framework_native.kernels.quantised import QuantisedWeight
from framework_native.models.entry import Entry
from framework_native.models.formats.saved import ALL, FLOATS, Block, Format, Grid, Saved, damaged, fields, scale_bytes
from framework_native.models.settings import Settings

Layout = Literal["gptq", "gptq_v2", "awq", "gptqmodel_awq"]

# Most other settings record how the tool was run, and each release adds some. These change what a layer computes.
_UNIMPLEMENTED = re.compile(r"rotation.*|hadamard.*|transform_config|adapter|activation|is_marlin_format")
_AUTO_ROUND_LAYOUTS: dict[str, Layout] = {
    "auto_round": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
}


class _Scheme(NamedTuple):
    layout: Layout
    bits: set[int]  # these two have several where some modules have settings of their own
    blocks: set[Block]
    ordered: bool


def gptq(settings: Settings) -> Format:
    layout = settings.take("checkpoint_format", settings.take("format", "gptq"))
    if layout not in ("gptq", "gptq_v2"):
        settings.refuse("checkpoint_format", layout)
    return _format("gptq", settings, layout)


def awq(settings: Settings) -> Format:
    for name in ("version", "format", "checkpoint_format"):
        if str(layout := settings.take(name, "gemm")).lower() != "gemm":
            settings.refuse(name, layout)
    if (backend := settings.take("backend", None)) == "llm-awq":
        settings.refuse("backend", backend)
    is_gptqmodel = "gptqmodel" in str(settings.take("meta", {}).get("quantizer"))
    return _format("awq", settings, "gptqmodel_awq" if is_gptqmodel else "awq")


def auto_round(settings: Settings) -> Format:
    if (packing := settings.take("packing_format")) not in _AUTO_ROUND_LAYOUTS:
        settings.refuse("packing_format", packing)
    return _format("auto-round", settings, _AUTO_ROUND_LAYOUTS[packing])


def _format(name: str, settings: Settings, layout: Layout) -> Format:
    settings.expect("pack_dtype", "int32")
    settings.expect("data_type", "int")
    common = {"bits": settings.take("bits"), "group_size": settings.take("group_size")}
    by_module: Mapping[str, Any] = settings.take("dynamic", None) or settings.take("extra_config", {})
    schemes = [common, *(common | own for own in by_module.values() if own and own.get("bits", 0) < 16)]
    for each in schemes:
        if each["bits"] not in (4, 8):
            settings.refuse("bits", each["bits"])
        if not (type(size := each["group_size"]) is int and (size > 0 or size == -1)):
            settings.refuse("group_size", size)
    # The weights do not show their order, and transformers would guess it too, so `auto` must stop here.
    if layout == "awq" and any(each["bits"] == 8 for each in schemes):
        raise LoadError(
            "tools pack AWQ's 8 bits in different orders, and quantization_config.meta.quantizer does not name "
            "GPTQModel, whose order the native engine reads; choose the backend that this checkpoint was made for"
        )
    scheme = _Scheme(
        layout,
        {int(each["bits"]) for each in schemes},
        {(1, ALL if each["group_size"] == -1 else each["group_size"]) for each in schemes},
        bool(settings.take("desc_act", False)) and not layout.endswith("awq"),
    )
    not_rounded = ("activations",) if settings.take("act_bits", 16) < 16 else ()
    for setting, value in settings.take_rest().items():
        if value and _UNIMPLEMENTED.fullmatch(setting):
            settings.refuse(setting, value)
    return Format(name, functools.partial(_entries, scheme), not_rounded)


def _entries(scheme: _Scheme, saved: Saved) -> Iterator[Entry]:
    for module in saved.stems(".qweight"):
        scales = saved.take(f"{module}.scales", FLOATS, (None, None))
        count, outputs = scales.shape
        zeros = saved.take(f"{module}.qzeros", ["int32"], (count, None))
        if (bits := next((each for each in scheme.bits if zeros.shape[1] * 32 == outputs * each), None)) is None:
            raise damaged(zeros.key, f"is {zeros.shape}, which does not fit {outputs} outputs and config.json's bits")
        is_awq = scheme.layout.endswith("awq")
        words = saved.take(f"{module}.qweight", ["int32"], (None, zeros.shape[1] if is_awq else outputs))
        inputs = words.shape[0] if is_awq else words.shape[0] * 32 // bits
        grid = Grid.find(words.key, (outputs, count), outputs, inputs, scheme.blocks)
        groups = None
        if scheme.ordered or f"{module}.g_idx" in saved.left:
            groups = saved.take(f"{module}.g_idx", ["int32", "int64"], (inputs,))
        reader = functools.partial(_read, scheme.layout, grid, bits, words, scales, zeros, groups)
        yield grid.entry(f"{module}.weight", reader, bits, scale_bytes(scales) + 1)


def _read(
    layout: Layout, grid: Grid, bits: int, words: Entry, scales: Entry, zeros: Entry, groups: Entry | None
) -> QuantisedWeight:
    if layout == "gptqmodel_awq" and bits == 8:  # it leaves these in order
        codes, points = fields(words.read(), bits).T.contiguous(), fields(zeros.read(), bits).T
    elif layout.endswith("awq"):
        codes, points = _awq_fields(words.read()), _awq_fields(zeros.read())
    else:
        # Version 1 saves each zero less one. GPTQModel subtracts from whole words, so a field may have borrowed.
        ones = sum(1 << shift for shift in range(0, 32, bits)) if layout == "gptq" else 0
        codes, points = fields(words.read().T, bits), fields(zeros.read() + ones, bits).T
    return grid.weight(words.key, codes, bits, "integer", scales.read().T, points, groups)


def _awq_fields(words: Tensor) -> Tensor:
    """With a row for each output. A word holds its even outputs, then its odd ones."""
    return fields(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2).contiguous()
