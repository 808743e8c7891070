"""A GGUF file's weights, widened for a transformers model."""

import logging
import math
import re
from typing import Any

import torch

from framework.pipeline.loading.gguf.tensor import GgufWeights
from framework.pipeline.loading.machine import require_memory

logger = logging.getLogger("framework.gguf")

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.down_proj\.(weight|bias)")


def widened_state_dict(name: str, weights: GgufWeights, config: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    count = sum(math.prod(tensor.shape) for tensor in weights.tensors.values())
    require_memory(count * dtype.itemsize, f"the weights of {name} in {dtype}", "choose a smaller model or dtype")
    if weights.quantization:
        logger.warning("transformers holds the %s weights of %s widened to %s", weights.quantization, name, dtype)
    # Vectors stay exact, for the modules that transformers keeps in float32.
    state = {key: each.values().to(dtype if len(each.shape) > 1 else None) for key, each in weights.tensors.items()}
    for first in filter(None, map(_FIRST_EXPERT.fullmatch, list(state))):
        _stack_experts(state, first[1], first[2], interleaved=config.model_type == "gpt_oss")
    return {key: tensor.contiguous() for key, tensor in state.items()}


def _stack_experts(state: dict[str, torch.Tensor], module: str, kind: str, interleaved: bool) -> None:
    """As transformers holds them in memory, which for some families is the only form that it loads."""
    first = ("gate", "up") if f"{module}.0.gate_proj.{kind}" in state else ("up",)
    ups, downs = [], list[torch.Tensor]()
    while f"{module}.{len(downs)}.down_proj.{kind}" in state:
        *parts, down = (state.pop(f"{module}.{len(downs)}.{each}_proj.{kind}") for each in (*first, "down"))
        ups.append(torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts))
        downs.append(down)
    suffix = "_bias" if kind == "bias" else ""
    state[f"{module}.{'_'.join(first)}_proj{suffix}"] = torch.stack(ups)
    state[f"{module}.down_proj{suffix}"] = torch.stack(downs)
