"""An adapter in memory, in the form that PEFT saves."""

import math
import re
from typing import TYPE_CHECKING, Any

from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.pipeline.loading.named_tensors import base_model, lazy_weights, plain_name, unwrapped
from framework.pipeline.loading.peft_models import adapter_settings

if TYPE_CHECKING:
    import torch

_PREFIX = "base_model.model."
# In a model's state dict, an adapter's tensors have its name in theirs.
_NAMED = re.compile(r"(.+\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.([^.]+)((?:\.[\w.]+)?)")


def adapter_weights(source: Any, config: Any = None) -> "tuple[dict[str, Any], dict[str, torch.Tensor]]":
    """What adapter_config.json and adapter_model.safetensors would hold, as copies on the CPU.

    `source` is a PeftModel, whose active adapter is taken, or a state dict with its LoraConfig as `config`.
    """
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
    else:
        chosen = {plain_name(each.name): each for each in weights}
    tensors = {
        _PREFIX + name.removeprefix("module.").removeprefix(_PREFIX): each.read().to("cpu", copy=True).contiguous()
        for name, each in chosen.items()
    }
    if wanted is not None:
        _apply_scales(base_model(source), wanted, bool(settings.get("use_rslora")), tensors)
    return settings, tensors


def _apply_scales(model: Any, adapter: str, is_rslora: bool, tensors: "dict[str, torch.Tensor]") -> None:
    """PEFT's `set_scale` and `rescale_adapter_scale` change the layers and not the config, so B takes the factor."""
    for path, layer in model.named_modules():
        if (name := f"{_PREFIX}{plain_name(path)}.lora_B.weight") in tensors:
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
