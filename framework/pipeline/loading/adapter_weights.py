"""An adapter from files or from memory, in the form that PEFT saves."""

import math
import os
import re
from typing import TYPE_CHECKING, Any

from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.pipeline.loading.adapter_files import ADAPTER_CONFIG, PEFT_PREFIX, AdapterFiles, open_adapter
from framework.pipeline.loading.lazy_weight import LazyWeight
from framework.pipeline.loading.named_tensors import base_model, lazy_weights, plain_name, unwrapped
from framework.pipeline.loading.peft_models import adapter_settings

if TYPE_CHECKING:
    import torch

# In a model's state dict, an adapter's tensors have its name in theirs.
_NAMED = re.compile(r"(.+\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.([^.]+)((?:\.[\w.]+)?)")


def adapter_weights(source: Any, config: Any = None) -> "tuple[dict[str, Any], dict[str, torch.Tensor]]":
    """What adapter_config.json and adapter_model.safetensors would hold, as copies on the CPU.

    `source` is a folder, a hub id, a PeftModel whose active adapter is taken, or a state dict with its LoraConfig as
    `config`.
    """
    if isinstance(source, str | os.PathLike | AdapterFiles):
        if config is not None:
            raise InvalidRequestError(f"config goes with a state dict; a saved adapter has its {ADAPTER_CONFIG}")
        files = source if isinstance(source, AdapterFiles) else open_adapter(source)
        settings, tensors = files.settings, files.tensors()
    else:
        settings, tensors = _in_memory(source, config)
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InvalidRequestError(f"the adapter's tensor {key} holds NaN or infinity")
    return settings, tensors


def _in_memory(source: Any, config: Any) -> "tuple[dict[str, Any], dict[str, torch.Tensor]]":
    import torch

    if isinstance(source, torch.nn.Module):
        if config is not None:
            raise InvalidRequestError("config goes with a state dict; a PEFT model has its own")
        wanted, config = _active_adapter(unwrapped(source))
    elif config is None:
        given = f"{' '.join(repr(source).split()):.60}"
        raise InvalidRequestError(
            f"an adapter is a folder, a hub id, a PeftModel, or a state dict and config=, not {given}"
        )
    else:
        wanted = None
    settings, weights = adapter_settings(config), lazy_weights(source, merge_adapters=False)

    named = [(match, each) for each in weights if (match := _NAMED.fullmatch(plain_name(each.name)))]
    if names := {match[2] for match, _ in named} - {"weight", "bias"}:
        if wanted is None and len(names) > 1:
            raise InvalidRequestError(f"the state dict has the adapters {', '.join(sorted(names))}; give one's tensors")
        own = [(match[1] + match[3], each) for match, each in named if match[2] == (wanted or min(names))]
        chosen = {name.replace(".modules_to_save", ""): each for name, each in own}
        chosen |= _trained_biases(settings.get("bias"), weights, chosen)
    else:
        chosen = {plain_name(each.name): each for each in weights}
    tensors = {
        PEFT_PREFIX + name.removeprefix("module.").removeprefix(PEFT_PREFIX): each.read()
        .to("cpu", copy=True)
        .contiguous()
        for name, each in chosen.items()
    }
    if wanted is not None:
        _apply_scales(base_model(source), wanted, bool(settings.get("use_rslora")), tensors)
    return settings, tensors


def _trained_biases(mode: str | None, weights: list[LazyWeight], own: dict[str, LazyWeight]) -> dict[str, LazyWeight]:
    """These are the base's own tensors, so they lack the adapter's name."""
    biases = {name: each for each in weights if (name := plain_name(each.name)).endswith(".bias")}
    if mode == "lora_only":
        return {name: each for name, each in biases.items() if name.replace("base_layer.bias", "lora_A.weight") in own}
    return {name: each for name, each in biases.items() if mode == "all" and not _NAMED.fullmatch(name)}


def _apply_scales(model: Any, adapter: str, is_rslora: bool, tensors: "dict[str, torch.Tensor]") -> None:
    """PEFT's `set_scale` and `rescale_adapter_scale` change the layers and not the config, so B takes the factor."""
    for path, layer in model.named_modules():
        names = (f"{PEFT_PREFIX}{plain_name(path)}.{up}" for up in ("lora_B.weight", "lora_B.bias", "lora_embedding_B"))
        for name in filter(tensors.__contains__, names):
            rank = layer.r[adapter]
            configured = layer.lora_alpha[adapter] / (math.sqrt(rank) if is_rslora else rank)
            if layer.scaling[adapter] != configured:
                tensors[name] = tensors[name].float() * (layer.scaling[adapter] / configured)


def _active_adapter(model: Any) -> tuple[str, Any]:
    if not getattr(model, "peft_config", None):
        raise InvalidRequestError(f"{type(model).__name__} has no PEFT adapter; update_weights takes a whole model")
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InvalidRequestError(f"the model has {len(active)} active adapters; choose one with set_adapter()")
    if (kind := adapter_settings(config := model.peft_config[active[0]])["peft_type"]) != "LORA":
        raise UnsupportedError(f"only LoRA adapters can be loaded, and this one is {kind}")
    return active[0], config
