"""compressed-tensors, as llm-compressor writes it. A module's tensors show which of the config's schemes it has."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from framework_native.kernels.quantised import QuantisedWeight
from framework_native.models.entry import Entry
from framework_native.models.formats import mxfp4
from framework_native.models.formats.fp8 import E4M3, fp8_entry, read_block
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
    fields,
    scale_bytes,
)
from framework_native.models.settings import Settings

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")


class _Scheme(NamedTuple):
    kind: str  # int4, int8, fp8 or mxfp4
    block: Block
    symmetric: bool
    ordered: bool


def compressed_tensors(settings: Settings) -> Format:
    if (sparsity := settings.take("sparsity_config", None)) and sparsity.get("format") != "dense":
        settings.refuse("sparsity_config", sparsity)
    groups, saved_as, schemes = settings.take("config_groups", {}), settings.take("format", None), []
    for name, group in groups.items():
        if group.get("weights"):
            if (own := group.get("format") or saved_as) not in _FORMATS:
                settings.refuse("format", own)
            schemes.append(_scheme(group["weights"], f"quantization_config.config_groups.{name}.weights."))
    asked = {
        "activations": any(each.get("input_activations") or each.get("output_activations") for each in groups.values()),
        "KV cache": settings.take("kv_cache_scheme", None),
    }
    # The modules that `ignore` lists are those that have no scales.
    settings.ignore("ignore", "version", "global_compression_ratio", "quantization_status")
    settings.refuse_unread()
    name = " ".join(["compressed-tensors", *sorted({each.kind for each in schemes})])
    return Format(name, functools.partial(_entries, schemes), tuple(what for what, is_so in asked.items() if is_so))


def _scheme(values: dict[str, Any], where: str) -> _Scheme:
    settings = Settings(values, where)
    number, bits, size = settings.take("type", "int"), settings.take("num_bits", 8), settings.take("group_size", -1)
    kind = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8", ("float", 4): "mxfp4"}.get((number, bits))
    if kind is None:
        settings.refuse(*(("num_bits", bits) if number in ("int", "float") else ("type", number)))
    block: Block
    match settings.take("strategy"):
        case "tensor":
            block = BY_TENSOR
        case "channel":
            block = BY_CHANNEL
        case "group":
            block = read_block(settings, "group_size", [1, size])
        case "block":
            block = read_block(settings, "block_structure", settings.take("block_structure"))
        case other:
            settings.refuse("strategy", other)
    if number == "float":
        settings.expect("symmetric", True)
    if kind == "mxfp4" and block != (1, mxfp4.GROUP):
        settings.refuse("group_size", size)
    ordered = settings.take("actorder", None) in (True, "group", "dynamic")
    scheme = _Scheme(kind, block, settings.take("symmetric", True), ordered)
    settings.ignore("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
    settings.refuse_unread()
    return scheme


def _entries(schemes: Sequence[_Scheme], saved: Saved) -> Iterator[Entry]:
    saved.drop_activation_scales()
    for module in saved.stems(".weight_scale"):
        key = f"{module}.weight"
        if (stored := saved.left.get(f"{key}_packed") or saved.left.get(key)) is None:
            raise damaged(f"{key}_scale", "has no weights beside it")
        dtype = dtype_name(stored)
        kinds = {E4M3: ["fp8"], "uint8": ["mxfp4"], "int8": ["int8", "int4"], "int32": ["int8", "int4"]}.get(dtype, [])
        if not (possible := [each for each in schemes if each.kind in kinds]):
            raise damaged(stored.key, f"is {dtype}, which is in none of config.json's schemes")
        if dtype == E4M3:
            if (zeros := saved.left.pop(f"{key}_zero_point", None)) and zeros.read().float().any():
                raise damaged(zeros.key, "is not zero, though its scheme is symmetric")
            yield fp8_entry(saved, key, f"{key}_scale", [each.block for each in possible])
        elif dtype == "uint8":
            scales = saved.take(f"{key}_scale", ["uint8"], (None, None))
            codes = saved.take(f"{key}_packed", ["uint8"], (scales.shape[0], scales.shape[1] * mxfp4.GROUP // 2))
            yield mxfp4.mxfp4_entry(key, codes, scales)
        else:
            yield _integer_entry(saved, key, possible)


def _integer_entry(saved: Saved, key: str, schemes: Sequence[_Scheme]) -> Entry:
    if f"{key}_packed" in saved.left:
        outputs, inputs = saved.take(f"{key}_shape", ["int64", "int32"], (2,)).read().tolist()
        codes = saved.take(f"{key}_packed", ["int32"], (outputs, None))
        schemes = [each for each in schemes if _words(inputs, int(each.kind[-1])) == codes.shape[1]]
        if not schemes:
            raise damaged(codes.key, f"is {codes.shape}, which does not fit {inputs} inputs and config.json's num_bits")
        bits = int(schemes[0].kind[-1])
    else:
        codes, bits = saved.take(key, ["int8"], (None, None)), 8
        outputs, inputs = codes.shape
    scales, zeros, groups = saved.take(f"{key}_scale", FLOATS), None, None
    grid = Grid.find(codes.key, scales.shape, outputs, inputs, [each.block for each in schemes])
    schemes = [each for each in schemes if Grid.of(outputs, inputs, each.block) == grid]
    if (name := f"{key}_zero_point") in saved.left or not any(each.symmetric for each in schemes):
        is_packed = name in saved.left and dtype_name(saved.left[name]) == "int32"
        shape = (_words(grid.shape[0], bits), grid.shape[1]) if is_packed else scales.shape
        zeros = saved.take(name, ["int32", "int8"], shape)
    if f"{key}_g_idx" in saved.left or all(each.ordered for each in schemes):
        groups = saved.take(f"{key}_g_idx", ["int32", "int64"], (inputs,))
    reader = functools.partial(_read_integers, grid, bits, codes, scales, zeros, groups)
    return grid.entry(key, reader, bits, scale_bytes(scales) + (zeros is not None))


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _read_integers(
    grid: Grid, bits: int, codes: Entry, scales: Entry, zeros: Entry | None, groups: Entry | None
) -> QuantisedWeight:
    """Its integers are signed. In words they are saved with half their range added, as they are here."""
    half, saved = 1 << (bits - 1), codes.read()
    unsigned = saved.view(torch.uint8) ^ half if saved.dtype == torch.int8 else fields(saved, bits)[:, : grid.inputs]
    points: int | torch.Tensor = half
    if zeros is not None:
        points = zeros.read()
        points = points.short() + half if points.dtype == torch.int8 else fields(points.T, bits).T[: grid.shape[0]]
    return grid.weight(codes.key, unsigned, bits, "integer", scales.read(), points, groups)
