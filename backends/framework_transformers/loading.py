"""Getting a transformers model that is ready to run."""

import inspect
from typing import Any

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import (
    Checkpoint,
    LocalOptions,
    Pooler,
    PoolingMode,
    explain_failures,
    load_pretrained,
    read_pooler,
    require_memory,
    torch_dtype,
)
from framework_transformers.placement import DeviceMap, choose_device


def load_model(
    checkpoint: Checkpoint,
    config: Any,
    options: LocalOptions,
    pooler: Pooler | None = None,
    device_map: DeviceMap | None = None,
) -> Any:
    if pooler is None:
        checkpoint.require_language_model()
    kind, settings = _pooling_class(checkpoint, config, pooler) if pooler else (_auto_class(checkpoint, config), {})
    device = choose_device(options.device, device_map)
    saved_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    is_merged = checkpoint.adapter and not getattr(config, "quantization_config", None)
    # Merged into 16 bits, much of an adapter's change would be rounded away.
    dtype = torch_dtype(options.dtype, torch.float32 if is_merged else saved_dtype, device)

    with explain_failures(checkpoint.name):
        if device.type == "cpu" and device_map is None and checkpoint.stored_weights:
            saved_bytes = sum(file.stat().st_size for file in set(checkpoint.stored_weights.files.values()))
            needed = saved_bytes * dtype.itemsize // saved_dtype.itemsize
            require_memory(needed, f"the weights of {checkpoint.name}", "choose a smaller model or dtype")
        # Older releases choose an attention that drops the cap without a word.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = {"attn_implementation": "eager"} if is_capped else {}
        model = load_pretrained(checkpoint, kind, **attention, **settings, dtype=dtype, device_map=device_map)
        return model.to(device) if device_map is None else model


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


def _pooling_class(checkpoint: Checkpoint, config: Any, pooler: Pooler) -> tuple[Any, dict[str, Any]]:
    """The auto class, and arguments for the model."""
    import transformers

    own_code = checkpoint.raw_config.get("auto_map", {})
    if pooler.model_class.endswith("RewardModel") and "AutoModel" in own_code:
        if not checkpoint.source["trust_remote_code"]:
            raise UnsupportedError(f"a {pooler.model_class} is the model's own code, which needs trust_remote_code")
        return transformers.AutoModel, {}
    if pooler.task == "token_classify":
        return transformers.AutoModelForTokenClassification, {}
    if pooler.task == "classify":
        return transformers.AutoModelForSequenceClassification, {}
    if config.model_type in ("t5", "mt5", "umt5"):  # saved without a decoder
        return transformers.AutoModelForTextEncoding, {}
    kind = None if "AutoModel" in own_code else transformers.MODEL_MAPPING.get(type(config), None)
    # BERT's own pooler goes unused, so a checkpoint need not have it.
    is_saved = checkpoint.safetensors and any("pooler." in name for name in checkpoint.safetensors.files)
    has_pooler = isinstance(kind, type) and "add_pooling_layer" in inspect.signature(kind).parameters
    return transformers.AutoModel, {"add_pooling_layer": False} if has_pooler and not is_saved else {}


def check_given_model(model: Any, options: LocalOptions, mode: PoolingMode | None) -> Pooler | None:
    """The caller's model is used as it is, so options that would change it are refused."""
    if not (hasattr(model, "forward") and hasattr(model, "config")):
        raise InvalidRequestError(f"model must be a hub id, a folder or a transformers model, not {model!r:.60}")
    pooler = read_pooler(model, mode)
    if (pooler is None and getattr(model, "generation_config", None) is None) or getattr(
        model, "main_input_name", "input_ids"
    ) != "input_ids":
        raise UnsupportedError(f"it runs models that write text from text, and {type(model).__name__} is not one")
    for name in ("dtype", "device"):
        actual, wanted = str(getattr(model, name)).removeprefix("torch."), getattr(options, name)
        if wanted not in ("auto", actual, actual.partition(":")[0]):
            raise InvalidRequestError(f"{name} is {wanted}, but the model in memory has {actual}; convert it first")
    if options.revision is not None:
        raise InvalidRequestError("revision applies to hub models, and this one is in memory")
    return pooler
