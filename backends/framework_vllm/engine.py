"""Loads vLLM's AsyncLLM in this process."""

import dataclasses
import functools
import importlib.util
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from framework import Capabilities, EngineInfo, InvalidRequestError, LoadError, UnsupportedError
from framework.backend import (
    AsyncEngine,
    Checkpoint,
    LocalOptions,
    LoopThread,
    ModelText,
    PreparedRequest,
    RunningRequests,
    SleepLevel,
    Vocabulary,
    check_change,
    explain_failures,
    unknown_name,
)
from framework_remote import vllm_capabilities
from framework_remote.relay import adapt_request
from framework_vllm.adapters import Adapter
from framework_vllm.weights import stage_weights
from framework_vllm.worker import VLLMWorker

logger = logging.getLogger("framework.vllm")

_INSTALL_HINT = "the vllm backend needs vLLM: `pip install vllm`, or pass base_url to use a vLLM server"
_OLDEST, _NEWEST = (0, 32), (0, 36)
_EXTENSION = "framework_vllm.extension.Extension"
# Engine arguments that would have no effect, since their work is done above the backend.
_DECIDED_HERE = ("model", "override_generation_config", "skip_tokenizer_init", "tokenizer_revision")


class VLLMEngine(AsyncEngine):
    _is_sleeping = False

    def __init__(self, model: Any, /, **given: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UnsupportedError("the vllm backend loads a hub id or a folder, not a model in memory")
        if re.search(r"\.gguf$|gguf:[\w.-]+$", os.fspath(model), re.IGNORECASE):
            raise UnsupportedError("the vllm backend does not load GGUF files; the native backend does")
        if importlib.util.find_spec("vllm") is None:
            raise LoadError(_INSTALL_HINT)
        options = LocalOptions(**{name: given.pop(name) for name in LocalOptions.model_fields if name in given})
        given.pop("base_url", None)
        with explain_failures("vLLM"):
            import vllm
        _check_version(vllm.__version__)
        with explain_failures("vLLM"):
            import vllm.config
        _check_arguments(given, vllm.AsyncEngineArgs)
        _check_device(options.device)
        checkpoint = Checkpoint(model, options)
        checkpoint.require_language_model()
        checkpoint.require_plain()
        tokenizer, generation_config = checkpoint.tokenizer(), checkpoint.generation_config()
        arguments = {
            "model": checkpoint.source["pretrained_model_name_or_path"],
            "revision": checkpoint.revision,
            "generation_config": "vllm",
            # Ids go in and out, so vLLM needs a tokenizer only to compile constraints.
            "skip_tokenizer_init": not isinstance(options.tokenizer, str | os.PathLike | None),
            "tokenizer": os.fspath(options.tokenizer) if isinstance(options.tokenizer, str | os.PathLike) else None,
            "structured_outputs_config": vllm.config.StructuredOutputsConfig(backend="guidance"),
            "disable_log_stats": True,
            "worker_extension_cls": _EXTENSION,
            **options.model_dump(include={"dtype", "max_model_len", "trust_remote_code"}),
            **given,
        }

        with LoopThread("framework-vllm") as loop:
            with explain_failures(f"{checkpoint.name} in vLLM"):
                llm = loop.call(functools.partial(_start, vllm, arguments))
            config = llm.model_config
            self._vllm = worker = VLLMWorker(llm, Vocabulary(tokenizer, config.get_vocab_size()))
            loop.at_close(worker.shut_down)
            self._checkpoint, self._options, self._config = checkpoint, options, config
            self._is_extended = arguments["worker_extension_cls"] == _EXTENSION
            self._takes_adapters = llm.vllm_config.lora_config is not None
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

    def check_request(self, request: PreparedRequest) -> None:
        self._vllm.adapters.request_for(request.source.adapter)

    @property
    def weight_version(self) -> int:
        return self._vllm.weight_version

    @property
    def adapters(self) -> Mapping[str, str]:
        return {name: adapter.digest for name, adapter in self._vllm.adapters.loaded.items()}

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        self.require_usable()
        check_change(running=running)
        if running != "finish":
            raise UnsupportedError("the vllm backend cannot update its weights under running requests")
        if self._config.quantization:
            raise UnsupportedError("the vllm backend cannot update quantised weights")
        repacks = self.info.device == "cpu"
        if repacks and not self._is_extended:
            raise UnsupportedError("on a CPU, update_weights cannot go with worker_extension_cls")
        folder, worker = stage_weights(weights, self._checkpoint, self._options), self._vllm

        async def reload() -> int:
            with folder as path:  # removed here, since an interrupted caller does not stop the update
                return await worker.reload_weights(path, repacks)

        return self.between_requests(reload)

    def sleep(self, level: SleepLevel = 1) -> None:
        check_change(level=level)
        if level != 1:
            raise UnsupportedError("the vllm backend sleeps only at level 1")
        if not self._config.enable_sleep_mode or self.info.device == "cpu":
            raise UnsupportedError("vLLM sleeps only on a GPU, and only if loaded with enable_sleep_mode=True")
        self.between_requests(self._vllm.sleep)
        self._is_sleeping = True

    def wake(self) -> None:
        self.between_requests(self._vllm.wake, drains=False)
        self._is_sleeping = False

    @property
    def is_sleeping(self) -> bool:
        return self._is_sleeping

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        if not self._takes_adapters:
            raise UnsupportedError("vLLM takes adapters only if loaded with enable_lora=True")
        if not (name and isinstance(name, str) and isinstance(source, str | os.PathLike) and config is None):
            raise InvalidRequestError("on this backend, load_adapter takes a name, and a folder or a hub id")
        load = functools.partial(self._vllm.load_adapter, name, Adapter(source))
        self.between_requests(load, drains=name in self.adapters)

    def unload_adapter(self, name: str) -> None:
        self.between_requests(functools.partial(self._vllm.unload_adapter, name))

    def adapt_request(self, request: PreparedRequest) -> PreparedRequest:
        return adapt_request(request, self.capabilities)


async def _start(vllm: Any, arguments: dict[str, Any]) -> Any:
    """On the engine's loop, because AsyncLLM keeps to the first loop that it sees."""
    from vllm.v1.engine.async_llm import AsyncLLM

    return AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(**arguments))


def _check_version(version: str) -> None:
    """AsyncLLM is no stable interface. A build from source may have no number, and is taken as new."""
    found = re.match(r"(\d+)\.(\d+)", version)
    release = (int(found[1]), int(found[2])) if found else None
    oldest, newest = (".".join(map(str, each)) for each in (_OLDEST, _NEWEST))
    if release is not None and release < _OLDEST and not version.startswith("0.1.dev"):
        raise LoadError(
            f"the vllm backend needs vLLM {oldest} or later, not {version}: `pip install -U vllm`, "
            "or pass base_url to use a vLLM server"
        )
    if release is None or not _OLDEST <= release <= _NEWEST:
        logger.warning("this backend was written for vLLM %s to %s, not %s; try `check` on it", oldest, newest, version)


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
    constraints = ("json_schema", "regex", "choices", "grammar", "tool_choice") if config.skip_tokenizer_init else ()
    is_processed, most = config.logprobs_mode == "processed_logprobs", config.max_logprobs
    capabilities = vllm_capabilities(processed_logprobs=is_processed, lacking=("extra_body", *constraints))
    why = f"it goes up to {most}, the max_logprobs option"
    return capabilities.refused_when(
        "top_logprobs", lambda asked: 0 <= most < (asked.top_logprobs or 0), why
    ).refused_when("prompt_logprobs", lambda asked: 0 <= most < (asked.prompt_logprobs or 0), why)
