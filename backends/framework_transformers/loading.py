"""Getting a transformers model that is ready to run."""

from typing import Any

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import (
    Checkpoint,
    LocalOptions,
    explain_failures,
    load_pretrained,
    one_line,
    require_memory,
    torch_dtype,
)


def load_model(checkpoint: Checkpoint, config: Any, options: LocalOptions) -> Any:
    checkpoint.require_language_model()
    kind = _auto_class(checkpoint, config)
    device = _device(options.device)
    saved_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    # Merged into 16 bits, much of an adapter's change would be rounded away.
    dtype = torch_dtype(options.dtype, torch.float32 if checkpoint.adapter else saved_dtype, device)

    with explain_failures(checkpoint.name):
        if device.type == "cpu" and checkpoint.safetensors:
            saved_bytes = sum(file.stat().st_size for file in set(checkpoint.safetensors.files.values()))
            needed = saved_bytes * dtype.itemsize // saved_dtype.itemsize
            require_memory(needed, f"the weights of {checkpoint.name}", "choose a smaller model or dtype")
        # Older releases choose an attention that drops the cap without a word.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = {"attn_implementation": "eager"} if is_capped else {}
        return load_pretrained(checkpoint, kind, **attention, dtype=dtype).to(device)


def _auto_class(checkpoint: Checkpoint, config: Any) -> Any:
    import transformers

    kinds = {"AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING}
    if not config.is_encoder_decoder:
        kinds = {
            "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        }
    for name, known in kinds.items():
        if name in checkpoint.raw_config.get("auto_map", {}) or type(config) in known:
            return getattr(transformers, name)
    raise UnsupportedError(f"it runs models that write text from text, and {config.model_type} is not one")


def check_given_model(model: Any, options: LocalOptions) -> None:
    """The caller's model is used as it is, so options that would change it are refused."""
    if not (hasattr(model, "forward") and hasattr(model, "config")):
        raise InvalidRequestError(f"model must be a hub id, a folder or a transformers model, not {model!r:.60}")
    if (
        getattr(model, "generation_config", None) is None
        or getattr(model, "main_input_name", "input_ids") != "input_ids"
    ):
        raise UnsupportedError(f"it runs models that write text from text, and {type(model).__name__} is not one")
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
