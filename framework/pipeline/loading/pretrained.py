"""Loading a checkpoint into a transformers model, with no weight made up or left out."""

import re
from collections.abc import Iterable
from typing import Any

from framework.contract.errors import LoadError
from framework.pipeline.loading.adapter_files import PEFT_PREFIX
from framework.pipeline.loading.adapter_weights import adapter_weights
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.peft_loading import as_part_of, require_peft, require_repeatable_start
from framework.pipeline.loading.stored_weights import StoredWeights

_WEIGHT = re.compile(r".*(\.weight|_?proj\.bias|\.weight_scale\w*)")


def load_pretrained(checkpoint: Checkpoint, auto_class: Any, **settings: Any) -> Any:
    """`auto_class.from_pretrained(**settings)`, but of the model that the checkpoint's files describe."""
    with explain_failures(checkpoint.name):
        stored, adapter = checkpoint.stored_weights, checkpoint.adapter
        if adapter:
            require_repeatable_start(adapter.settings)
            require_peft()
        recipe, trained = adapter_weights(adapter) if adapter else ({}, {})
        config = checkpoint.config()
        if checkpoint.gguf:  # transformers' own reader drops settings, such as RoPE's scaling
            from framework.pipeline.loading.gguf.state_dict import widened_state_dict

            state = widened_state_dict(checkpoint.name, checkpoint.gguf, config, settings.get("dtype", config.dtype))
            auto_class = _model_class(auto_class, config, False)
            source = {"pretrained_model_name_or_path": None, "state_dict": state}
        elif stored and (stored.stray or stored.is_wrapped or (adapter and adapter.name == checkpoint.name)):
            # Given files, transformers would read a stray tensor, miss wrapped names, or fetch an adapter's base.
            auto_class = _model_class(auto_class, config, checkpoint.source["trust_remote_code"])
            source = {"pretrained_model_name_or_path": None, "state_dict": dict(stored.tensors())}
        else:
            source = checkpoint.source
        model, report = auto_class.from_pretrained(**source, **settings, config=config, output_loading_info=True)
        # transformers has filled these with random numbers. An adapter may bring a head of its own.
        if missing := [key for key in report["missing_keys"] if PEFT_PREFIX + key not in trained]:
            lacking = min(missing)
            raise LoadError(f"cannot load {checkpoint.name} as a {type(model).__name__}: its weights lack {lacking}")
        if unused := _unused_in_layers(model, report["unexpected_keys"]):
            raise LoadError(f"cannot load {checkpoint.name}: config.json has no place for its tensor {min(unused)}")
        if stored and report["unexpected_keys"] and not _knows_scheme(checkpoint.raw_config):
            _refuse_bare_codes(checkpoint.name, stored, set(report["unexpected_keys"]))
        return (as_part_of(model, recipe, trained) if adapter else model).eval()


def _model_class(auto_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """An auto class takes no state dict."""
    import torch

    with torch.device("meta"):
        return type(auto_class.from_config(config, trust_remote_code=trust_remote_code))


def _knows_scheme(config: dict[str, Any]) -> bool:
    from transformers.quantizers import AutoHfQuantizer

    scheme = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return bool(scheme and AutoHfQuantizer.supports_quant_method(scheme))


def _refuse_bare_codes(name: str, stored: StoredWeights, unexpected: set[str]) -> None:
    """Under a scheme that it does not know, transformers takes codes for weights, and leaves their scales unused."""
    beside = {f"{key.rpartition('.')[0]}.weight": key for key in unexpected}
    for key, tensor in stored.tensors():
        if key in beside and key not in unexpected and tensor.itemsize == 1:
            raise LoadError(f"cannot load {name}: {key} is quantised, and transformers would ignore {beside[key]}")


def _unused_in_layers(model: Any, unexpected: Iterable[str]) -> list[str]:
    """A tower or a value head beside the model may go unused, but not a part of its own layers."""
    import torch

    stacks = {name: len(module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    # Layers for multi-token prediction are stored after the last one.
    has_more = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)
    unused = []
    for key in filter(_WEIGHT.fullmatch, unexpected):
        if place := re.match(r"(.+?)\.(\d+)\.", key):
            layers = stacks.get(place[1]) or stacks.get(f"{model.base_model_prefix}.{place[1]}")
            if layers and not (has_more and int(place[2]) >= layers):
                unused.append(key)
    return unused
