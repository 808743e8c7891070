"""Loads vLLM's AsyncLLM in this process."""

import dataclasses
import functools
import importlib.util
import logging
import os
from typing import Any

from framework import Capabilities, EngineInfo, InvalidRequestError, LoadError, UnsupportedError
from framework.backend import (
    AsyncEngine,
    Checkpoint,
    LocalOptions,
    LoopThread,
    ModelText,
    explain_failures,
    unknown_name,
)
from framework_remote.capabilities import VLLM, vllm_with_processed_logprobs, without
from framework_vllm.worker import VLLMWorker

logger = logging.getLogger("framework.vllm")

_INSTALL_HINT = (
    "the vllm backend needs vLLM: `pip install vllm` (it pins torch, so give it an environment of its own, and install "
    "this project there too), or pass base_url to use a vLLM server"
)
# Engine arguments that would have no effect, since their work is done above the backend.
_DECIDED_HERE = ("model", "override_generation_config", "skip_tokenizer_init", "tokenizer_revision")


class VLLMEngine(AsyncEngine):
    def __init__(self, model: Any, /, **given: Any) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise LoadError(_INSTALL_HINT)
        if not isinstance(model, str | os.PathLike):
            raise UnsupportedError("the vllm backend loads a hub id or a folder, not a model in memory")
        options = LocalOptions(**{name: given.pop(name) for name in LocalOptions.model_fields if name in given})
        given.pop("base_url", None)
        with explain_failures("vLLM"):
            import vllm
        _check_arguments(given, vllm.AsyncEngineArgs)
        _check_device(options.device)
        checkpoint = Checkpoint(model, options)
        tokenizer, generation_config = checkpoint.tokenizer(), checkpoint.generation_config()
        arguments = {
            "model": checkpoint.source["pretrained_model_name_or_path"],
            "revision": checkpoint.revision,
            "generation_config": "vllm",
            "skip_tokenizer_init": True,  # ids go in and out
            "disable_log_stats": True,
            **options.model_dump(include={"dtype", "max_model_len", "trust_remote_code"}),
            **given,
        }

        with LoopThread("framework-vllm") as loop:
            with explain_failures(f"{checkpoint.name} in vLLM"):
                llm = loop.call(functools.partial(_start, vllm, arguments))
            worker = VLLMWorker(llm)
            loop.at_close(worker.shut_down)
            config = llm.model_config
            info = EngineInfo(
                backend="vllm",
                version=vllm.__version__,
                model=checkpoint.name,
                revision=checkpoint.revision,
                device=str(llm.vllm_config.device_config.device_type),
                dtype=str(config.dtype).removeprefix("torch."),
                max_model_len=config.max_model_len,
            )
            text = ModelText(
                tokenizer=tokenizer,
                generation_config=generation_config,
                vocab_size=config.get_vocab_size(),
                context=config.max_model_len,
            )
            super().__init__(loop, worker, info, _capabilities(config), text, options)
        logger.info("%s: %s on %s", info.model, info.dtype, info.device)


async def _start(vllm: Any, arguments: dict[str, Any]) -> Any:
    """On the engine's loop, because AsyncLLM keeps to the first loop that it sees."""
    from vllm.v1.engine.async_llm import AsyncLLM

    return AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(**arguments))


def _check_arguments(given: dict[str, Any], engine_arguments: Any) -> None:
    known = {field.name for field in dataclasses.fields(engine_arguments)} - set(_DECIDED_HERE)
    for name in given.keys() - known:
        if name in _DECIDED_HERE:
            raise InvalidRequestError(f"vLLM's {name} has no effect here, where requests are prepared above it")
        raise InvalidRequestError(unknown_name("option", name, known | set(LocalOptions.model_fields)))
    if given.get("logprobs_mode", "raw_logprobs") not in ("raw_logprobs", "processed_logprobs"):
        raise InvalidRequestError("logprobs_mode must be raw_logprobs or processed_logprobs")


def _check_device(device: str) -> None:
    from vllm.platforms import current_platform

    if device not in ("auto", current_platform.device_type):
        raise UnsupportedError(
            f"this build of vLLM runs on {current_platform.device_type}, not {device}; CUDA_VISIBLE_DEVICES picks GPUs"
        )


def _capabilities(config: Any) -> Capabilities:
    capabilities, most = without(VLLM, "extra_body"), config.max_logprobs
    if config.logprobs_mode == "processed_logprobs":
        capabilities = vllm_with_processed_logprobs(capabilities)
    why = f"it goes up to {most}, the max_logprobs option"
    return capabilities.refused_when(
        "top_logprobs", lambda asked: 0 <= most < (asked.top_logprobs or 0), why
    ).refused_when("prompt_logprobs", lambda asked: 0 <= most < (asked.prompt_logprobs or 0), why)
