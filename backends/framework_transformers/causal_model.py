"""Runs any causal model on a batch of rows."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from framework_transformers.dynamic_rope import DynamicRope
from framework_transformers.placement import input_device

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # it varies with the model and the release
_KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


@dataclass(frozen=True, kw_only=True)
class Shortcuts:
    """Ways to save work over plain forward passes. Not every model gives the same logits with each."""

    cache: bool = False
    positions: bool = False  # tell the model its positions
    padding: bool = False  # batch rows of different lengths
    chunks: bool = False  # add several tokens to a cache at once


@dataclass
class BatchState:
    """What a model remembers of some rows."""

    cache: Any  # None: rows are run whole each step
    mask: torch.Tensor  # [row, position], 0 over the padding on the left

    def holds_only_keys_and_values(self) -> bool:
        return type(self.cache) is DynamicCache and all(
            type(layer) in _KEY_VALUE_LAYERS and layer.get_seq_length() in (0, self.mask.shape[1])
            for layer in self.cache.layers
        )


@dataclass(frozen=True)
class Wanted:
    """What one pass is to give."""

    keep: int = 1  # for how many of each row's last positions
    hidden_states: bool = False
    images: Mapping[str, torch.Tensor] = field(default_factory=dict)  # more inputs, for a prefill of one row


class Output(NamedTuple):
    logits: torch.Tensor  # [row, position, token]
    state: Any
    hidden: torch.Tensor | None


class CausalModel:
    def __init__(self, model: Any, shortcuts: Shortcuts) -> None:
        self.shortcuts = shortcuts
        self._model = model
        self.arguments = _arguments(model)
        self._cache_argument = cache_argument(model)
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        # Past this length longrope rotates every position anew, which outdates the cached keys.
        self.rope_switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        self.dynamic_rope = DynamicRope(model)

    def prefill(self, rows: Sequence[list[int]], wanted: Wanted) -> Output:
        width = max(map(len, rows))
        ids = [[row[0]] * (width - len(row)) + row for row in rows]
        mask = torch.tensor(
            [[0] * (width - len(row)) + [1] * len(row) for row in rows], device=input_device(self._model)
        )
        return self._forward(ids, BatchState(None, mask), wanted)

    def decode(self, rows: Sequence[list[int]], state: BatchState, new: int, wanted: Wanted) -> Output:
        """`state` covers all but the last `new` tokens of each row, which is at most its `longest_step`."""
        if state.cache is None or state.mask.shape[1] == self.rope_switch:
            return self.prefill(rows, wanted)
        mask = functional.pad(state.mask, (0, new), value=1)
        return self._forward([row[-new:] for row in rows], BatchState(state.cache, mask), wanted)

    def longest_step(self, state: BatchState) -> int:
        if state.cache is not None and not self.shortcuts.chunks:
            return 1
        if self.dynamic_rope.start < sys.maxsize:  # each later token is rotated by a length of its own
            return max(1, self.dynamic_rope.start - state.mask.shape[1])
        before_switch = (self.rope_switch or 0) - state.mask.shape[1]
        return before_switch if before_switch > 0 else sys.maxsize

    def is_one_pass(self, prompt_length: int) -> bool:
        """Whether the whole prompt must be read at once, as `generate` reads it."""
        return prompt_length > self.dynamic_rope.start

    def select(self, state: BatchState, rows: list[int]) -> None:
        """Keeps these rows, which may repeat."""
        indices = torch.tensor(rows, device=state.mask.device)
        state.mask = state.mask[indices]
        if state.cache is not None:
            state.cache.reorder_cache(indices)
        if self.shortcuts.padding:
            self._resize(state, int(state.mask.sum(dim=1).max()))

    def merge(self, state: BatchState, other: BatchState) -> bool:
        """Appends the other's rows, if this model allows it."""
        if not self.shortcuts.padding:
            return False
        width = max(state.mask.shape[1], other.mask.shape[1])
        self._resize(state, width)
        self._resize(other, width)
        state.mask = torch.cat([state.mask, other.mask])
        for layer, other_layer in zip(_filled_layers(state), _filled_layers(other), strict=True):
            layer.keys = torch.cat([layer.keys, other_layer.keys])
            layer.values = torch.cat([layer.values, other_layer.values])
        return True

    def _resize(self, state: BatchState, width: int) -> None:
        """Adds or removes padding on the left."""
        if width == state.mask.shape[1]:
            return
        state.mask = functional.pad(state.mask, (width - state.mask.shape[1], 0))
        for layer in _filled_layers(state):
            kept = width
            if layer.is_sliding:
                layer.cumulative_length, kept = width, min(width, layer.sliding_window - 1)
            padding = (0, 0, kept - layer.keys.shape[-2], 0)
            layer.keys, layer.values = functional.pad(layer.keys, padding), functional.pad(layer.values, padding)

    def _forward(self, ids: list[list[int]], state: BatchState, wanted: Wanted) -> Output:
        inputs: dict[str, Any] = {"input_ids": torch.tensor(ids, device=state.mask.device), "return_dict": True}
        if self.shortcuts.padding:
            inputs["attention_mask"] = state.mask
        if self.shortcuts.positions:
            inputs["position_ids"] = (state.mask.cumsum(dim=1) - 1).clamp(min=0)[:, -len(ids[0]) :]
        if "logits_to_keep" in self.arguments:
            inputs["logits_to_keep"] = wanted.keep
        if "use_cache" in self.arguments:
            inputs["use_cache"] = self.shortcuts.cache
        if state.cache is not None:
            inputs[self._cache_argument] = state.cache
        if wanted.hidden_states:
            inputs["output_hidden_states"] = True
        for name, tensor in wanted.images.items():
            inputs[name] = tensor.to(
                input_device(self._model), self._model.dtype if tensor.is_floating_point() else None
            )
        if wanted.images and "token_type_ids" in self.arguments:  # Gemma 3 lets an image's tokens see each other
            inputs["token_type_ids"] = (inputs["input_ids"] == self._model.config.image_token_id).long()
        if state.mask.shape[1] >= self.dynamic_rope.start:
            self.dynamic_rope.forget()
        with evaluating(self._model):
            outputs = self._model(**inputs)
        caches = (value for value in outputs.values() if isinstance(value, Cache) and self.shortcuts.cache)
        hidden = outputs.hidden_states[-1][:, -wanted.keep :] if wanted.hidden_states else None
        return Output(outputs.logits[:, -wanted.keep :], BatchState(next(caches, None), state.mask), hidden)


def _arguments(model: Any) -> set[str]:
    bare = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT hides the signature
    return set(inspect.signature(getattr(bare, "_orig_mod", bare).forward).parameters)


def cache_argument(model: Any) -> str:
    return next((name for name in _CACHE_ARGUMENTS if name in _arguments(model)), "past_key_values")


def _filled_layers(state: BatchState) -> list[Any]:
    """A layer that borrows another's keys has none of its own."""
    return [layer for layer in state.cache.layers if layer.get_seq_length()]


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off for one pass, and leaves a model that is being trained as it was."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
