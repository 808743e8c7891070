"""Getting a transformers model that is ready to run."""

from typing import Any

import torch

from framework import InvalidRequestError, LoadError, UnsupportedError
from framework.backend import Checkpoint, LocalOptions, explain_failures, one_line, require_memory


def load_model(checkpoint: Checkpoint, config: Any, options: LocalOptions) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    has_own_code = "AutoModelForCausalLM" in checkpoint.raw_config.get("auto_map", {})
    if config.is_encoder_decoder or not (has_own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UnsupportedError(f"it runs causal language models, and {config.model_type} is not one")
    device = _device(options.device)
    saved_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    dtype = _dtype(options.dtype, saved_dtype, device)

    with explain_failures(checkpoint.name):
        saved_bytes = sum(file.stat().st_size for file in checkpoint.safetensors_files())
        if device.type == "cpu":
            needed = saved_bytes * dtype.itemsize // saved_dtype.itemsize
            require_memory(needed, f"the weights of {checkpoint.name}", "choose a smaller model or dtype")
        model, report = AutoModelForCausalLM.from_pretrained(**checkpoint.source, dtype=dtype, output_loading_info=True)
        if report["missing_keys"]:  # transformers has filled them with random numbers
            raise LoadError(f"cannot load {checkpoint.name}: its weights lack {min(report['missing_keys'])}")
        return model.to(device).eval()


def check_given_model(model: Any, options: LocalOptions) -> None:
    """The caller's model is used as it is, so options that would change it are refused."""
    if not (hasattr(model, "forward") and hasattr(model, "config")):
        raise InvalidRequestError(f"model must be a hub id, a folder or a transformers model, not {model!r:.60}")
    if model.config.is_encoder_decoder or getattr(model, "generation_config", None) is None:
        raise UnsupportedError(f"it runs causal language models, and {type(model).__name__} is not one")
    for name in ("dtype", "device"):
        actual, wanted = str(getattr(model, name)).removeprefix("torch."), getattr(options, name)
        if wanted not in ("auto", actual, actual.partition(":")[0]):
            raise InvalidRequestError(f"{name} is {wanted}, but the model in memory has {actual}; convert it first")
    if options.revision is not None:
        raise InvalidRequestError("revision applies to hub models, and this one is in memory")


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # torch raises several kinds, AssertionError among them
        raise InvalidRequestError(f"device {name!r} cannot be used: {one_line(error)}") from None


def _dtype(name: str, saved: torch.dtype, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    # On a CPU without instructions for them, 16-bit products are several times slower than float32.
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return saved if device.type != "cpu" or (saved == torch.bfloat16 and has_bf16) else torch.float32
