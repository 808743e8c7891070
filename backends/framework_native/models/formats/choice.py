"""Finds a checkpoint's format from its config, and reads its tensors by that."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from framework import LoadError, UnsupportedError
from framework_native.models.entry import Entry
from framework_native.models.formats.bitsandbytes import bitsandbytes
from framework_native.models.formats.compressed_tensors import compressed_tensors
from framework_native.models.formats.fp8 import E4M3, fp8
from framework_native.models.formats.gptq import auto_round, awq, gptq
from framework_native.models.formats.mxfp4 import mxfp4
from framework_native.models.formats.saved import Format, Saved, damaged, dtype_name
from framework_native.models.settings import Settings

_METHODS: dict[str, Callable[[Settings], Format]] = {
    "auto-round": auto_round,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "mxfp4": mxfp4,
}

_KEYS = ("quantization_config", "compression_config")  # the second is of earlier releases of llm-compressor
_PIECE = re.compile(r"\.(qweight|qzeros|g_idx|absmax|SCB|weight_packed|weight_scale)$|_(scale_inv|proj_scales)$")


def read_format(config: Mapping[str, Any]) -> Format | None:
    if isinstance(of_mlx := config.get("quantization"), dict) and of_mlx.keys() >= {"bits", "group_size"}:
        raise LoadError("the model is quantised in MLX's format, which is not read; use its original or a GGUF file")
    found = ((key, each[key]) for key in _KEYS for each in (config, config.get("text_config") or {}) if each.get(key))
    key, values = next(found, (None, None))
    if not values:
        return None
    settings = Settings(values, f"{key}.")
    is_bitsandbytes = values.get("load_in_4bit") or values.get("load_in_8bit")  # which once named no method
    method = settings.take("quant_method", "bitsandbytes") if is_bitsandbytes else settings.take("quant_method")
    if method not in _METHODS:
        known = ", ".join(_METHODS)
        raise UnsupportedError(f"it reads {known}, and this model's {key}.quant_method is {method!r:.60}")
    return _METHODS[method](settings)


def without_quantisation(config: Any) -> Any:
    """Takes it out of a transformers config, for a model whose tensors are read by `read_format`."""
    for each in (config, getattr(config, "text_config", config)):
        for key in _KEYS:
            vars(each).pop(key, None)
    return config


def with_quantised(entries: Iterable[Entry], stored_as: Format) -> list[Entry]:
    """One entry takes the place of each quantised matrix's tensors. Only headers and settings are read."""
    saved = Saved(entries)
    quantised = list(stored_as.entries(saved))
    for key, entry in saved.left.items():
        if _PIECE.search(key) or (key.endswith(".weight") and dtype_name(entry) in ("int8", "uint8", E4M3)):
            raise damaged(key, f"is not part of a whole matrix in {stored_as.name}")
    return [*saved.left.values(), *quantised]
