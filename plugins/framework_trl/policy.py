"""The engine that holds the trainer's policy: loading it, keeping its weights current, and its sleep."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from framework import InferEngine, UnsupportedError, load_engine
from framework.training import named_weights
from framework_trl.sampling import SamplingSettings

logger = logging.getLogger("framework.trl")


class PolicyEngine:
    """It loads at the first sync, since only then has accelerate placed and sharded the model."""

    def __init__(
        self, trainer: Any, backend: str | None, options: Mapping[str, Any], sampling: SamplingSettings
    ) -> None:
        args, sharding = trainer.args, trainer._dist
        if sharding.is_zero3 or sharding.fsdp_version == 1:
            raise UnsupportedError("weights cannot be synced from DeepSpeed ZeRO-3 or FSDP1; use FSDP2, ZeRO-2 or DDP")
        if sharding.is_fsdp and backend == "transformers":
            raise UnsupportedError("the transformers backend runs the trainer's own model, which FSDP shards")
        self._trainer = trainer
        self._sampling = sampling
        self._backend = backend
        self._options = dict(options)
        if args.use_vllm and args.vllm_mode == "server":
            url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
            self._options.setdefault("base_url", url)
        self._model_name = self._options.pop("model", trainer.model.config.name_or_path)
        self._is_server = self._options.get("base_url") is not None
        self._engine: InferEngine | None = None
        self._can_sleep = not self._is_server  # a server's memory is of no use to the trainer
        self._sleep_level = 0

    def sync(self) -> None:
        if self._engine is not None:
            self._update(self._engine)
        elif self._is_server or self._backend not in (None, "native", "transformers"):
            self._update(engine := self._load_by_name())
            self._engine = engine
        else:
            self._engine = self._load_from_memory()
        self._sleep_level = min(self._sleep_level, 1)

    def awake(self) -> InferEngine:
        if self._engine is None or self._sleep_level == 2:
            self.sync()
        assert self._engine is not None
        if self._sleep_level:
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()  # what the trainer's step has freed
            self._engine.wake()
            self._sleep_level = 0
        return self._engine

    def sleep(self) -> None:
        if self._engine is None or self._sleep_level or not self._can_sleep:
            return
        try:
            if self._trainer.args.vllm_enable_sleep_mode and self._engine.info.backend == "native":
                self._engine.sleep(2)
                self._sleep_level = 2
            else:
                self._engine.sleep()
                self._sleep_level = 1
        except UnsupportedError as error:
            logger.info("the engine stays awake while the trainer works: %s", error)
            self._can_sleep = False

    def _update(self, engine: InferEngine) -> None:
        model, accelerator = self._trainer.model, self._trainer.accelerator
        if not self._is_server:
            engine.update_weights(model)
            return
        # The processes share the server: one uploads, and only while no other samples.
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            engine.update_weights(model)
        elif self._trainer._dist.is_fsdp:
            for _ in named_weights(model):  # gathering a tensor takes every rank
                pass
        accelerator.wait_for_everyone()

    def _load_from_memory(self) -> InferEngine:
        trainer = self._trainer
        if self._backend != "transformers":
            try:
                return self._load(trainer.model, "native", **self._native_defaults())
            except UnsupportedError as error:
                if self._backend == "native" or trainer._dist.is_fsdp:
                    raise
                logger.warning("using the transformers backend (native: %s)", error)
        return self._load(trainer.model, "transformers")

    def _load_by_name(self) -> InferEngine:
        defaults = {}
        if self._backend == "vllm" and not self._is_server:
            defaults["gpu_memory_utilization"] = self._trainer.args.vllm_gpu_memory_utilization
            if self._sampling.processed_equals_tempered:
                defaults["logprobs_mode"] = "processed_logprobs"
        return self._load(self._model_name, self._backend or "openai", **defaults)

    def _load(self, model: Any, backend: str, **defaults: Any) -> InferEngine:
        trainer = self._trainer
        defaults["tokenizer"] = trainer._tokenizer if self._is_server else trainer.processing_class
        if trainer.args.vllm_max_model_length is not None:
            defaults["max_model_len"] = trainer.args.vllm_max_model_length
        return load_engine(model, backend, **{"generation_config": "neutral", **defaults, **self._options})

    def _native_defaults(self) -> dict[str, Any]:
        model, accelerator = self._trainer.model, self._trainer.accelerator
        in_bfloat16 = accelerator.mixed_precision == "bf16" or model.dtype == torch.bfloat16
        if accelerator.device.type == "cuda":
            return {
                "device": str(accelerator.device),
                "dtype": "bfloat16" if in_bfloat16 else "float32",
                "gpu_memory_utilization": self._trainer.args.vllm_gpu_memory_utilization,
            }
        # Merged into bfloat16 weights, most of a young LoRA delta would be rounded away.
        dtype = "bfloat16" if in_bfloat16 and not hasattr(model, "peft_config") else "float32"
        return {"device": "cpu", "dtype": dtype, "threads": torch.get_num_threads()}
