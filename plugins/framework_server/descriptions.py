"""The model and the server, as each API describes them. Our own remote backends read these at load."""

from typing import Any

from framework_server.model import ServedModel

_OWNER = "framework-infer"
_MOST_STOPS = 64


def model_cards(model: ServedModel) -> list[dict[str, Any]]:
    common: dict[str, Any] = {
        "object": "model",
        "created": model.created,
        "owned_by": _OWNER,
        "max_model_len": model.context,
    }
    # Our own client then sends messages, and does not hold the usage to the ids: a controller's counts every sample.
    if not model.returns_ids or model.info_field("controller"):
        common["answers_in_ids"] = False
    if model.info.task not in (None, "generate"):
        fields = {"task", "labels", "multi_label", "embedding_size", "prompts"}
        common["pooling"] = model.info.model_dump(include=fields, exclude_none=True)
    return [
        {"id": model.name, **common, "root": model.checkpoint, "parent": None},
        *({"id": name, **common, "root": name, "parent": model.name} for name in model.adapters),
    ]


def sglang_model(model: ServedModel) -> dict[str, Any]:
    return {
        "model_path": model.checkpoint,
        "tokenizer_path": model.checkpoint,
        "served_model_name": model.name,
        "is_generation": model.info.task in (None, "generate"),
        "has_image_understanding": model.honours("images"),
    }


def sglang_server(model: ServedModel, version: str) -> dict[str, Any]:
    return {
        **sglang_model(model),
        "version": version,
        "context_length": model.context,
        "dtype": model.info_field("dtype") or "auto",
        "enable_deterministic_inference": model.repeats_seeds,
        "incremental_streaming_output": False,
    }


def tgi_info(model: ServedModel, version: str) -> dict[str, Any]:
    """A length of 0 is one that the engine does not report."""
    options = model.options
    return {
        "model_id": model.checkpoint,
        "model_sha": model.info_field("revision"),
        "model_pipeline_tag": "text-generation",  # so `![](...)` in a prompt is only text
        "max_concurrent_requests": options.max_queue,
        "max_best_of": options.max_n,
        "max_stop_sequences": _MOST_STOPS,
        "max_input_tokens": (model.context or 1) - 1,
        "max_total_tokens": model.context or 0,
        "validation_workers": 1,
        "max_client_batch_size": options.max_queue,
        "router": _OWNER,
        "version": version,
    }
