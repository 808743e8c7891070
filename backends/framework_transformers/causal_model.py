"""Runs any causal model on a batch of rows, using as much padding and caching as that model takes safely."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # it varies with the model and the release


@dataclass
class BatchState:
    """What a model remembers of some rows."""

    cache: Any  # None: the model keeps none that we can use, and rows are run whole each step
    mask: torch.Tensor  # [row, position], 0 over the padding on the left


class CausalModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        bare = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT hides the signature
        self._arguments = set(inspect.signature(getattr(bare, "_orig_mod", bare).forward).parameters)
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), None)
        self.takes_padding = False
        with torch.no_grad():  # one pass shows what no config reliably says
            logits, state = self.prefill([[0]])
        self.vocab_size: int = logits.shape[-1]
        self.has_cache = state.cache is not None
        layers = {type(layer) for layer in getattr(state.cache, "layers", [None])}
        # Padding would leak into a recurrent state, or shift positions that the model counts itself. And longrope
        # picks its factors by the longest row. Such models batch only rows of one length.
        self.takes_padding = (
            layers <= {DynamicLayer, DynamicSlidingWindowLayer}
            and {"attention_mask", "position_ids"} <= self._arguments
            and "longrope" not in str(getattr(model.config.get_text_config(), "rope_parameters", ""))
        )

    def prefill(self, rows: Sequence[list[int]]) -> tuple[torch.Tensor, BatchState]:
        """Returns the logits that follow each row."""
        width = max(map(len, rows))
        ids = [[row[0]] * (width - len(row)) + row for row in rows]
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=self._model.device)
        return self._forward(ids, BatchState(None, mask))

    def decode(self, rows: Sequence[list[int]], state: BatchState) -> tuple[torch.Tensor, BatchState]:
        """`state` covers all but the last token of each row."""
        if state.cache is None:
            return self.prefill(rows)
        mask = functional.pad(state.mask, (0, 1), value=1)
        return self._forward([row[-1:] for row in rows], BatchState(state.cache, mask))

    def select(self, state: BatchState, rows: list[int]) -> None:
        """Keeps these rows, which may repeat."""
        indices = torch.tensor(rows, device=state.mask.device)
        state.mask = state.mask[indices]
        if state.cache is not None:
            state.cache.reorder_cache(indices)
        if self._is_plain(state):
            self._resize(state, int(state.mask.sum(dim=1).max()))

    def merge(self, state: BatchState, other: BatchState) -> bool:
        """Appends the other's rows, if this kind of cache allows it."""
        if not (self._is_plain(state) and self._is_plain(other)):
            return False
        width = max(state.mask.shape[1], other.mask.shape[1])
        self._resize(state, width)
        self._resize(other, width)
        state.mask = torch.cat([state.mask, other.mask])
        for layer, other_layer in zip(state.cache.layers, other.cache.layers, strict=True):
            layer.keys = torch.cat([layer.keys, other_layer.keys])
            layer.values = torch.cat([layer.values, other_layer.values])
        return True

    def _is_plain(self, state: BatchState) -> bool:
        """Whether the cache is nothing but a key and a value for each position."""
        return (
            self.takes_padding
            and type(state.cache) is DynamicCache
            and all(type(layer) is DynamicLayer for layer in state.cache.layers)
            and all(layer.get_seq_length() == state.mask.shape[1] for layer in state.cache.layers)
        )

    def _resize(self, state: BatchState, width: int) -> None:
        """Adds or removes padding on the left."""
        if extra := width - state.mask.shape[1]:
            state.mask = functional.pad(state.mask, (extra, 0))
            for layer in state.cache.layers:
                layer.keys, layer.values = (
                    functional.pad(part, (0, 0, extra, 0)) for part in (layer.keys, layer.values)
                )

    def _forward(self, ids: list[list[int]], state: BatchState) -> tuple[torch.Tensor, BatchState]:
        inputs: dict[str, Any] = {"input_ids": torch.tensor(ids, device=state.mask.device), "return_dict": True}
        if self.takes_padding:
            positions = (state.mask.cumsum(dim=1) - 1).clamp(min=0)
            inputs |= {"attention_mask": state.mask, "position_ids": positions[:, -len(ids[0]) :]}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = 1
        if self._cache_argument is not None:
            inputs |= {"use_cache": True, self._cache_argument: state.cache}
        with _evaluating(self._model):
            outputs = self._model(**inputs)
        caches = (value for value in outputs.values() if isinstance(value, Cache) and self._cache_argument)
        return outputs.logits[:, -1], BatchState(next(caches, None), state.mask)


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off for one pass, and leaves a model that is being trained as it was."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
