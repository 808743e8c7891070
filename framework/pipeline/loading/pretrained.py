"""Loading a checkpoint into a transformers model, with no weight made up or left out."""

import importlib.util
import re
from collections.abc import Iterable
from typing import Any

from framework.contract.errors import LoadError, UnsupportedError
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.stored_weights import find_pickled

_WEIGHT = re.compile(r".*(\.weight|_?proj\.bias|\.weight_scale\w*)")


def load_pretrained(checkpoint: Checkpoint, auto_class: Any, **settings: Any) -> Any:
    """`auto_class.from_pretrained(**settings)`, but of the model that the checkpoint's files describe."""
    with explain_failures(checkpoint.name):
        stored, adapter = checkpoint.safetensors, checkpoint.adapter
        stored = stored or (find_pickled(checkpoint) if adapter else None)
        if adapter and not importlib.util.find_spec("peft"):
            raise UnsupportedError(f"{checkpoint.name} has an adapter, and applying it here needs pip install peft")
        config = checkpoint.config()
        if checkpoint.gguf:  # transformers' own reader drops settings, such as RoPE's scaling
            from framework.pipeline.loading.gguf.state_dict import widened_state_dict

            state = widened_state_dict(checkpoint.name, checkpoint.gguf, config, settings.get("dtype", config.dtype))
            auto_class = _model_class(auto_class, config, False)
            source = {"pretrained_model_name_or_path": None, "state_dict": state}
        elif stored and (adapter or stored.stray):
            # Given files, transformers would read the stray tensor, or fetch another base for the adapter.
            auto_class = _model_class(auto_class, config, checkpoint.source["trust_remote_code"])
            source = {"pretrained_model_name_or_path": None, "state_dict": dict(stored.tensors())}
        else:
            source = checkpoint.source
        model, report = auto_class.from_pretrained(**source, **settings, config=config, output_loading_info=True)
        if report["missing_keys"]:  # transformers has filled them with random numbers
            lacking = min(report["missing_keys"])
            raise LoadError(f"cannot load {checkpoint.name} as a {type(model).__name__}: its weights lack {lacking}")
        if unused := _unused_in_layers(model, report["unexpected_keys"]):
            raise LoadError(f"cannot load {checkpoint.name}: config.json has no place for its tensor {min(unused)}")
        if stored and adapter:
            import peft

            model = peft.PeftModel.from_pretrained(model, str(adapter)).merge_and_unload(safe_merge=True)
        return model.eval()


def _model_class(auto_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """An auto class takes no state dict."""
    import torch

    with torch.device("meta"):
        return type(auto_class.from_config(config, trust_remote_code=trust_remote_code))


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
