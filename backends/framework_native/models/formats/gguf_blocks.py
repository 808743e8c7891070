"""Decodes GGUF's blocks into codes and scales, with nothing lost. Each function takes [outputs, blocks, bytes]."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from framework_native.kernels.quantised import Factors, QuantisedWeight

_IQ4 = (-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0)
_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """[outputs, fields]. Each `run` of bytes holds that many fields in its lowest bits, then as many above them."""
    runs: Tensor = packed.unflatten(-1, (-1, 1, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (runs >> shifts).bitwise_and_((1 << bits) - 1).flatten(1)


def _joined(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    return low.add_(high, alpha=1 << low_bits)


def _halves(pairs: Tensor) -> Tensor:
    return pairs.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(blocks: Tensor) -> QuantisedWeight:
    scale, codes = blocks.split([2, 32], -1)
    return QuantisedWeight((codes ^ 128).flatten(1), 8, "integer", 32, Factors(_halves(scale)), zeros=128)


def _q4_0(blocks: Tensor) -> QuantisedWeight:
    scale, codes = blocks.split([2, 16], -1)
    return QuantisedWeight(_fields(codes, 4, 16), 4, "integer", 32, Factors(_halves(scale)), zeros=8)


def _q4_1(blocks: Tensor) -> QuantisedWeight:
    scale, offset, low = blocks.split([2, 2, 16], -1)
    codes = _fields(low, 4, 16)
    return QuantisedWeight(codes, 4, "integer", 32, Factors(_halves(scale)), minima=Factors(-_halves(offset)))


def _q5_0(blocks: Tensor) -> QuantisedWeight:
    scale, high, low = blocks.split([2, 4, 16], -1)
    codes = _joined(_fields(low, 4, 16), _fields(high, 1, 1), 4)
    return QuantisedWeight(codes, 5, "integer", 32, Factors(_halves(scale)), zeros=16)


def _q5_1(blocks: Tensor) -> QuantisedWeight:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = _joined(_fields(low, 4, 16), _fields(high, 1, 1), 4)
    return QuantisedWeight(codes, 5, "integer", 32, Factors(_halves(scale)), minima=Factors(-_halves(offset)))


def _two_levels(inner: Tensor, outer: Tensor, zero: int = 0) -> Factors:
    return Factors(inner.flatten(1).view(torch.int8) - zero, _halves(outer))


def _q2_k(blocks: Tensor) -> QuantisedWeight:
    inner, codes, scale, minimum = blocks.split([16, 64, 2, 2], -1)
    scales, minima = _two_levels(inner & 15, scale), _two_levels(inner >> 4, minimum)
    return QuantisedWeight(_fields(codes, 2, 32), 2, "integer", 16, scales, minima=minima)


def _q3_k(blocks: Tensor) -> QuantisedWeight:
    high, low, inner_low, inner_high, scale = blocks.split([32, 64, 8, 4, 2], -1)
    scales = _two_levels(_joined(_fields(inner_low, 4, 8), _fields(inner_high, 2, 4), 4), scale, zero=32)
    return QuantisedWeight(_joined(_fields(low, 2, 32), _fields(high, 1, 32), 2), 3, "integer", 16, scales, zeros=4)


def _with_k_factors(codes: Tensor, bits: int, head: Tensor) -> QuantisedWeight:
    """Eight scales and eight minima of 6 bits. The last four of each have their top bits above the first four."""
    scale, minimum, scales, minima, low = head.split([2, 2, 4, 4, 4], -1)
    scales = torch.cat([scales & 63, low & 15 | scales >> 6 << 4], -1)
    minima = torch.cat([minima & 63, low >> 4 | minima >> 6 << 4], -1)
    return QuantisedWeight(codes, bits, "integer", 32, _two_levels(scales, scale), minima=_two_levels(minima, minimum))


def _q4_k(blocks: Tensor) -> QuantisedWeight:
    head, codes = blocks.split([16, 128], -1)
    return _with_k_factors(_fields(codes, 4, 32), 4, head)


def _q5_k(blocks: Tensor) -> QuantisedWeight:
    head, high, low = blocks.split([16, 32, 128], -1)
    return _with_k_factors(_joined(_fields(low, 4, 32), _fields(high, 1, 32), 4), 5, head)


def _q6_k(blocks: Tensor) -> QuantisedWeight:
    low, high, inner, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _joined(_fields(low, 4, 64), _fields(high, 2, 32), 4)
    return QuantisedWeight(codes, 6, "integer", 16, _two_levels(inner, scale), zeros=32)


def _iq4_nl(blocks: Tensor) -> QuantisedWeight:
    scale, codes = blocks.split([2, 16], -1)
    return QuantisedWeight(_fields(codes, 4, 16), 4, _IQ4, 32, Factors(_halves(scale)))


def _iq4_xs(blocks: Tensor) -> QuantisedWeight:
    scale, inner_high, inner_low, codes = blocks.split([2, 2, 4, 128], -1)
    scales = _two_levels(_joined(_fields(inner_low, 4, 1), _fields(inner_high, 2, 1), 4), scale, zero=32)
    return QuantisedWeight(_fields(codes, 4, 16), 4, _IQ4, 32, scales)


def _mxfp4(blocks: Tensor) -> QuantisedWeight:
    exponent, codes = blocks.split([1, 16], -1)
    scales = (exponent.flatten(1).short() << 7).clamp_(min=64).view(torch.bfloat16)  # 2 ** -127 is subnormal
    return QuantisedWeight(_fields(codes, 4, 16), 4, _E2M1, 32, Factors(scales))


# With the bytes of a block.
_DECODERS: Mapping[str, tuple[Callable[[Tensor], QuantisedWeight], int]] = {
    "Q8_0": (_q8_0, 34),
    "Q4_0": (_q4_0, 18),
    "Q4_1": (_q4_1, 20),
    "Q5_0": (_q5_0, 22),
    "Q5_1": (_q5_1, 24),
    "Q2_K": (_q2_k, 84),
    "Q3_K": (_q3_k, 110),
    "Q4_K": (_q4_k, 144),
    "Q5_K": (_q5_k, 176),
    "Q6_K": (_q6_k, 210),
    "IQ4_NL": (_iq4_nl, 18),
    "IQ4_XS": (_iq4_xs, 136),
    "MXFP4": (_mxfp4, 17),
}
PACKED_TYPES = frozenset(_DECODERS)


def decode_blocks(type_name: str, rows: Tensor) -> QuantisedWeight:
    """`rows` is uint8, [outputs, bytes]."""
    decode, size = _DECODERS[type_name]
    return decode(rows.unflatten(1, (-1, size)))
