"""Replacing a transformers model's weights in place."""

import os
import re
from typing import Any

import torch

from framework import InvalidRequestError
from framework.backend import LazyWeight, LocalOptions, Pooler, lazy_weights, open_checkpoint, unknown_name, unwrapped
from framework_transformers.loading import load_model

# The settings that change what a model computes, and that the shapes of its tensors do not show.
_ARITHMETIC = re.compile(
    r"^(model_type|rope_.*|hidden_act.*|.*norm_eps.*|sliding_window|layer_types|num_attention_heads|num_experts_per_tok"
    r"|.*_softcapping|.*_multiplier)$"
)


def checked_update(
    model: Any, given: Any, options: LocalOptions, pooler: Pooler | None
) -> list[tuple[torch.Tensor, LazyWeight]]:
    """Each of the model's tensors that is to change, with its new values. It changes nothing itself."""
    if isinstance(given, torch.nn.Module) and unwrapped(given) is unwrapped(model):
        return []  # the caller trains the very model that runs here
    if isinstance(given, str | os.PathLike):
        dtype = str(model.dtype).removeprefix("torch.")
        options = options.model_copy(update={"revision": None, "device": "cpu", "dtype": dtype})
        checkpoint = open_checkpoint(given, options)
        given = load_model(checkpoint, checkpoint.config(), options, pooler)
    if isinstance(given, torch.nn.Module):
        _require_same_model(unwrapped(model), unwrapped(given))
    own = {_bare(name): each for name, each in model.state_dict().items()}
    has_adapters = any(".base_layer." in name for name in own)
    updates: dict[object, tuple[torch.Tensor, LazyWeight]] = {}
    for new in lazy_weights(given, merge_adapters=not (has_adapters or hasattr(model, "peft_config"))):
        if (target := own.get(_bare(new.name))) is None:
            raise InvalidRequestError(unknown_name("tensor", new.name, own)[:300])
        if target.is_meta:  # a copy into it would be lost without a word
            raise InvalidRequestError(f"{new.name} cannot be replaced: the model's device_map has offloaded it")
        if new.shape != target.shape:
            raise InvalidRequestError(f"{new.name} is {new.shape}, but the model's is {tuple(target.shape)}")
        if new.dtype.is_floating_point != target.is_floating_point():
            raise InvalidRequestError(f"{new.name} must be a tensor of the model's kind of number")
        if new.dtype.itemsize == 1 < target.itemsize:  # FP8 codes, which mean nothing without their scales
            raise InvalidRequestError(f"{new.name} is {new.dtype}; give its values in 16 or 32 bits")
        _, first = updates.setdefault((target.device, target.data_ptr(), target.shape), (target, new))
        if first.identity != new.identity and not torch.equal(values := first.read(), new.read().to(values)):
            raise InvalidRequestError(
                f"{first.name} and {new.name} are one tensor in the model, but their new values differ"
            )
    if not updates:
        raise InvalidRequestError("the new weights are empty")
    return list(updates.values())


def _require_same_model(own: Any, given: Any) -> None:
    if (scales := _lora_scales(own)) and _lora_scales(given) not in ({}, scales):
        raise InvalidRequestError("the new weights are of another model than the engine's: their LoRA scales differ")
    if not hasattr(given, "config"):
        return
    old, new = own.config.get_text_config().to_dict(), given.config.get_text_config().to_dict()
    for name in filter(_ARITHMETIC.search, old):
        if new.get(name, old[name]) != old[name]:
            raise InvalidRequestError(f"the new weights are of another model than the engine's: they differ in {name}")


def _lora_scales(model: Any) -> dict[str, Any]:
    return {_bare(name): layer.scaling for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def _bare(name: str) -> str:
    """Without what DistributedDataParallel, torch.compile, activation checkpointing and a PeftModel add."""
    name = name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
    return name.removeprefix("module.").removeprefix("base_model.model.")
