"""Dynamic RoPE scaling. Past the trained context, a pass rotates by the length of its longest row."""

import sys
from typing import Any

import torch

from framework_transformers.placement import input_device


class DynamicRope:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._rotaries: list[tuple[Any, dict[str, str]]] = []  # each with the arguments that choose a kind of layer
        for module in model.modules():
            if (kind := getattr(module, "rope_type", None)) == "dynamic":
                self._rotaries.append((module, {}))
            elif isinstance(kind, dict):
                self._rotaries += [(module, {"layer_type": name}) for name, each in kind.items() if each == "dynamic"]
        # The longest text that is not scaled.
        self.start: int = min((each.original_max_seq_len for each, _ in self._rotaries), default=sys.maxsize)

    def forget(self) -> None:
        """transformers keeps the frequencies of the longest text so far, until it sees a short one."""
        zero = torch.zeros(1, 1, device=input_device(self._model))
        for rotary, arguments in self._rotaries:
            rotary(zero, zero.long(), **arguments)
