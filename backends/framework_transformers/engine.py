"""Puts the transformers backend together, from a checkpoint or a model in memory."""

import logging
import os
import sys
import weakref
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch
from pydantic import Field

from framework import Capabilities, EngineInfo, InvalidRequestError, UnsupportedError
from framework.backend import (
    Checkpoint,
    LocalOptions,
    ModelText,
    Pooler,
    PoolingMode,
    PreparedRequest,
    RunningRequests,
    SleepLevel,
    SteppingEngine,
    adapter_weights,
    check_change,
    context_length,
    explain_failures,
    load_companions,
    open_checkpoint,
    read_pooler,
)
from framework_transformers import CAPABILITIES
from framework_transformers.adapters import Adapters
from framework_transformers.dynamic_rope import DynamicRope
from framework_transformers.hooks import find_residual_stream
from framework_transformers.loading import check_given_model, load_model
from framework_transformers.placement import DeviceMap, input_device
from framework_transformers.pooling import PoolingStepper
from framework_transformers.probe import fastest_faithful
from framework_transformers.stepper import Runnable, TransformersStepper
from framework_transformers.weights import checked_update

logger = logging.getLogger("framework.transformers")

_CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length", "seq_length")
_CONTEXT_IF_UNSTATED = 8192
# Others give images positions or attention of their own, which the batching here would lose.
_IMAGE_MODELS = ("gemma3", "idefics3", "llava", "smolvlm")


class TransformersOptions(LocalOptions):
    max_num_seqs: int = Field(default=32, ge=1)
    max_num_batched_tokens: int = Field(default=2048, ge=1)  # prompts prefilled together, padding included
    enable_jump_forward: bool = True
    device_map: DeviceMap | None = None  # spreads the layers over devices, as in `from_pretrained`
    pooling: PoolingMode | None = None  # makes it an embedding model, pooled in this way


class TransformersEngine(SteppingEngine):
    steered = True

    def __init__(self, model: Any, /, **given: Any) -> None:
        options = TransformersOptions(**given)
        if isinstance(model, str | os.PathLike):
            origin = open_checkpoint(model, options)
            identity, config = origin.identity, origin.config()
            pooler = read_pooler(origin, options.pooling)
        elif options.device_map is not None:
            raise InvalidRequestError("device_map applies to a model that is loaded by name, and this one is in memory")
        else:
            pooler = check_given_model(model, options, options.pooling)
            origin, config = model, model.config
            identity = {"model": config.name_or_path or type(model).__name__}
        companions = load_companions(origin, options, config if config.model_type in _IMAGE_MODELS else None)
        if isinstance(origin, Checkpoint):
            model = load_model(origin, config, options, pooler, options.device_map)
        self._model, self._options = weakref.ref(model), options.model_copy(update={"tokenizer": None})
        self._pooler = pooler
        self._digests: dict[str, str] = {}
        if pooler is not None:
            text = _pooled_text(model.config.get_text_config(), companions.tokenizer, pooler, options)
            info = _info(model, identity, text.context, pooler.info())
            adapters = Adapters[Any](model, lambda each: each, self._digests)
            self._adapters: Adapters[Any] = weakref.proxy(adapters)  # the engine's thread owns it, and frees it
            pooling = PoolingStepper(adapters, pooler, options.max_num_seqs, options.max_num_batched_tokens)
            super().__init__(pooling, info, Capabilities(exact=frozenset({"adapter"})), text, options)
            return

        context = _context(model.config.get_text_config(), options, DynamicRope(model).start)

        def prepare(each: Any) -> Runnable:
            fastest, vocab_size = fastest_faithful(each, context)
            return Runnable(fastest, find_residual_stream(each), vocab_size)

        with explain_failures(identity["model"]):
            adapters = Adapters(model, prepare, self._digests)
        self._adapters = weakref.proxy(adapters)
        runnable, stream, vocab_size = adapters.base
        images = companions.images if runnable.shortcuts.cache else None  # or they would be encoded for each token
        info = _info(model, identity, context, {"task": "generate"})
        text = ModelText(
            tokenizer=companions.tokenizer,
            generation_config=companions.generation_config,
            vocab_size=vocab_size,
            context=context,
            encoder_decoder=config.is_encoder_decoder,
            images=images,
            residual_shape=stream.shape if stream else None,
            takes_embeds=stream is not None and stream.takes_embeds,
            no_images=f"this backend takes images only for {', '.join(_IMAGE_MODELS)}, and not for {config.model_type}",
        )
        stepper = TransformersStepper(
            adapters, images, options.max_num_seqs, options.max_num_batched_tokens, options.enable_jump_forward
        )
        capabilities = CAPABILITIES
        if config.is_encoder_decoder:
            reason = "an encoder-decoder gives its prompt no probability; score a continuation instead"
            capabilities = capabilities.refused_when(
                "prompt_logprobs", lambda each: each.prompt_logprobs is not None, reason
            )
        super().__init__(stepper, info, capabilities, text, options)

    def check_request(self, request: PreparedRequest) -> None:
        if request.source.adapter is not None:
            self._adapters.named(request.source.adapter)

    @property
    def adapters(self) -> Mapping[str, str]:
        return dict(self._digests)

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        if not (isinstance(name, str) and name):
            raise InvalidRequestError(f"an adapter's name must be some text, not {name!r:.60}")
        settings, tensors = adapter_weights(source, config)
        self.between_steps(
            lambda: self._adapters.load(settings, tensors), lambda loaded: self._adapters.name(name, loaded)
        )

    def unload_adapter(self, name: str) -> None:
        self.between_steps(lambda: self._adapters.named(str(name)), lambda _: self._adapters.unname(name))

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        self.require_usable()
        updates = checked_update(self._model(), weights, self._options, self._pooler)

        @torch.inference_mode()
        def write() -> None:
            for target, new in updates:
                if (values := new.read()).data_ptr() != target.data_ptr():
                    target.copy_(values)

        return self.replace_weights(write, running)

    def sleep(self, level: SleepLevel = 1) -> None:
        """Only running requests hold keys and values here, but torch keeps a GPU's freed memory until it is asked."""
        check_change(level=level)
        if level != 1:
            raise UnsupportedError("the transformers backend keeps its model whole; the native backend has level 2")
        self.set_asleep(True, torch.cuda.empty_cache)

    def wake(self) -> None:
        self.set_asleep(False, lambda: None)


def _info(model: Any, identity: dict[str, Any], context: int, task: dict[str, Any]) -> EngineInfo:
    quantised = getattr(model.config, "quantization_config", None)
    method = quantised.get("quant_method") if isinstance(quantised, dict) else getattr(quantised, "quant_method", None)
    more = {"tensor_parallel_size": 1, "quantization": getattr(method, "value", method), **task}
    info = EngineInfo(
        backend="transformers",
        version=version("transformers"),
        device=str(input_device(model)),
        dtype=str(model.dtype).removeprefix("torch."),
        kernels=model.config._attn_implementation,
        threads=torch.get_num_threads(),
        max_model_len=context,
        hidden_size=getattr(model.config.get_text_config(), "hidden_size", None),
        **identity,
        **more,
    )
    logger.info("%s: %s on %s, %d threads", info.model, info.dtype, info.device, info.threads)
    return info


def _pooled_text(config: Any, tokenizer: Any, pooler: Pooler, options: LocalOptions) -> ModelText:
    context = pooler.context(_context(config, options), tokenizer, options.max_model_len)
    return ModelText(
        tokenizer=tokenizer, generation_config={}, vocab_size=config.vocab_size, context=context, pooler=pooler
    )


def _context(config: Any, options: LocalOptions, dynamic_from: int = sys.maxsize) -> int:
    stated = (getattr(config, name, None) for name in _CONTEXT_SETTINGS)
    trained = next((length for length in stated if isinstance(length, int) and length > 0), None)
    if trained is None:
        return options.max_model_len or _CONTEXT_IF_UNSTATED
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        trained = max(trained, int(rope["original_max_position_embeddings"] * rope["factor"]))
    scaling = rope.get("full_attention") or rope
    # Only when asked, since some configs give the scaled length already.
    if scaling.get("rope_type") == "linear" or (scaling.get("rope_type") == "dynamic" and dynamic_from == trained):
        trained = max(trained, min(options.max_model_len or 0, int(trained * scaling["factor"])))
    return context_length(options, trained)
