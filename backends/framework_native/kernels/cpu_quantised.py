"""Hands quantised weights to the compiled kernels, which pack them."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy.typing as npt
import torch

from framework_native.kernels import _cpu
from framework_native.kernels.quantised import Factors, QuantisedWeight

_BITS_OF = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size, since NumPy has no bfloat16


def bits_of(tensor: torch.Tensor) -> npt.NDArray[Any]:
    return tensor.cpu().view(_BITS_OF[tensor.itemsize]).numpy()


def storage_of(dtype: torch.dtype) -> _cpu.Storage:
    return _cpu.Storage[str(dtype).removeprefix("torch.")]


def scheme_of(weight: QuantisedWeight) -> Hashable:
    """Equal for weights that can share panels."""
    factors = [each and each.inner.dtype for each in (weight.scales, weight.minima)]
    order = None if weight.order is None else weight.order.cpu().numpy().tobytes()
    zero = weight.zeros if isinstance(weight.zeros, int) else None
    return weight.bits, weight.levels, weight.group_size, zero, order, *factors


def pack(runtime: _cpu.Runtime, parts: Sequence[QuantisedWeight], bias: Sequence[float], gated: bool) -> _cpu.Matrix:
    """The parts have one scheme."""
    like = parts[0]
    if like.levels == "integer":
        codes = _cpu.Codes[f"int{min(bits for bits in (4, 5, 6, 8) if bits >= like.bits)}"]
    else:
        codes = _cpu.Codes.e4m3 if like.levels == "e4m3" else _cpu.Codes.table
    zero = like.zeros if isinstance(like.zeros, int) else 0
    table = () if isinstance(like.levels, str) else like.levels
    order = [] if like.order is None else like.order.tolist()
    fields = [
        (
            bits_of(part.codes.contiguous()),
            _fields(part.scales),
            _fields(part.minima) if part.minima else None,
            None if isinstance(part.zeros, int) else _fields(Factors(part.zeros.half())),  # exact up to 2,048
        )
        for part in parts
    ]
    return runtime.quantised(_cpu.Scheme(codes, like.group_size, zero, table, like.unit, order), fields, gated, bias)


def _fields(factors: Factors) -> tuple[npt.NDArray[Any], _cpu.Storage, npt.NDArray[Any] | None]:
    inner, outer = factors
    return bits_of(inner.contiguous()), storage_of(inner.dtype), None if outer is None else bits_of(outer.contiguous())
