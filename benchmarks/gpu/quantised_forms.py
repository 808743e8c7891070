"""Random weights in the form of each published format."""

from typing import Any

import torch

from framework_native.kernels.quantised import SUPERGROUP, Factors, QuantisedWeight

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_TABLE = tuple(torch.linspace(-1.2, 1.3, 16).sinh().tolist())
FORMS: dict[str, dict[str, Any]] = {
    "fp8 blocks": {"bits": 8, "levels": "e4m3", "group_size": 128, "dtype": torch.float32},
    "int8 channels": {"bits": 8, "zeros": 128, "dtype": torch.bfloat16},
    "gptq": {"bits": 4, "group_size": 128, "zeros": "each", "reordered": True},
    "awq": {"bits": 4, "group_size": 48, "zeros": "each"},
    "mxfp4": {"bits": 4, "levels": _E2M1, "group_size": 32, "dtype": torch.bfloat16},
    "nf4": {"bits": 4, "levels": _TABLE, "group_size": 64, "dtype": torch.float32},
    "int3": {"bits": 3, "group_size": 64, "zeros": 4},
    "q5_0": {"bits": 5, "group_size": 32, "zeros": 16},
    "q4_k": {"bits": 4, "group_size": 32, "two_levels": True, "minima": True},
    "q5_k": {"bits": 5, "group_size": 32, "two_levels": True, "minima": True},
    "q6_k": {"bits": 6, "group_size": 16, "zeros": 32, "two_levels": True},
}


def random_weight(name: str, outputs: int, inputs: int, seed: int = 0) -> QuantisedWeight:
    """Its values are of the order of 0.1."""
    form: dict[str, Any] = {"levels": "integer", "zeros": 0, "dtype": torch.float16} | FORMS[name]
    generator = torch.Generator().manual_seed(seed)
    bits, levels, group_size = form["bits"], form["levels"], form.get("group_size", inputs)
    groups = -(-inputs // group_size)

    def integers(low: int, high: int, width: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(low, high, (outputs, width), generator=generator, dtype=dtype)

    def factors(size: float) -> Factors:
        if form.get("two_levels"):
            outer = size / 64 * (0.5 + torch.rand(outputs, inputs // SUPERGROUP, generator=generator))
            return Factors(integers(-64, 64, groups, torch.int8), outer.half())
        return Factors((size * torch.randn(outputs, groups, generator=generator)).to(form["dtype"]))

    codes = integers(0, 1 << bits, inputs, torch.uint8)
    if levels == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    return QuantisedWeight(
        codes=codes,
        bits=bits,
        levels=levels,
        group_size=group_size,
        scales=factors(0.2 / {"integer": 1 << bits, "e4m3": 256}.get(levels, 4)),
        zeros=integers(0, (1 << bits) + 1, groups, torch.int16) if form["zeros"] == "each" else form["zeros"],
        minima=factors(0.1) if form.get("minima") else None,
        order=torch.randperm(inputs, generator=generator) if form.get("reordered") else None,
    )
