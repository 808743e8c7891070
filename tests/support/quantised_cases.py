"""Random weights in every scheme that a format is brought to."""

import torch

from framework_native.kernels.quantised import SUPERGROUP, Factors, QuantisedWeight

_HALVES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_ANY_LEVELS = tuple(torch.linspace(-1, 1, 16).sin().tolist())

# Bits, levels, group size (0: a whole row), the scales' dtype (int8: two levels), zeros (None: by group), and extras.
SCHEMES = {
    "Q8_0": (8, "integer", 32, torch.float16, 128, ""),
    "Q4_0": (4, "integer", 32, torch.float16, 8, ""),
    "Q5_1": (5, "integer", 32, torch.float16, 0, "minima"),
    "Q3_K": (3, "integer", 16, torch.int8, 4, ""),
    "Q4_K": (4, "integer", 32, torch.int8, 0, "minima"),
    "Q5_K": (5, "integer", 32, torch.int8, 0, "minima"),
    "Q6_K": (6, "integer", 16, torch.int8, 32, ""),
    "AWQ": (4, "integer", 128, torch.float16, None, ""),
    "GPTQ": (4, "integer", 48, torch.bfloat16, None, "order"),
    "GPTQ of 8 bits": (8, "integer", 0, torch.float32, None, "order minima"),
    "groups of 12": (4, "integer", 12, torch.float16, 8, ""),
    "FP8 in blocks": (8, "e4m3", 128, torch.float32, 0, ""),
    "FP8 by channel": (8, "e4m3", 0, torch.bfloat16, 0, ""),
    "MXFP4": (4, (*_HALVES, *(-each for each in _HALVES)), 32, torch.bfloat16, 0, ""),
    "NF4": (4, _ANY_LEVELS, 64, torch.float32, 0, ""),
}


def needs_supergroups(scheme):
    return SCHEMES[scheme][3] == torch.int8


def random_weight(scheme, outputs, inputs, seed=0):
    """Its values are of the order of 1 / sqrt(inputs)."""
    bits, levels, group_size, dtype, zeros, extras = SCHEMES[scheme]
    generator, group_size = torch.Generator().manual_seed(seed), group_size or inputs
    groups = -(-inputs // group_size)

    def integers(low, high, columns, dtype):
        return torch.randint(low, high, (outputs, columns), generator=generator).to(dtype)

    def factors(size):
        if dtype != torch.int8:
            return Factors((torch.randn(outputs, groups, generator=generator) * size).to(dtype))
        outer = torch.randn(outputs, inputs // SUPERGROUP, generator=generator) * size / 64
        return Factors(integers(-128, 128, groups, torch.int8), outer.half())

    codes = integers(0, 2**bits, inputs, torch.uint8)
    if levels == "e4m3":
        codes[codes & 0x7F == 0x7F] = 1  # not NaN
    spread = {"integer": 2**bits / 2, "e4m3": 100}.get(levels, 1)
    return QuantisedWeight(
        codes,
        bits,
        levels,
        group_size,
        factors(inputs**-0.5 / spread),
        integers(0, 2**bits + 1, groups, torch.int16) if zeros is None else zeros,
        factors(inputs**-0.5) if "minima" in extras else None,
        torch.randperm(inputs, generator=generator) if "order" in extras else None,
    )
