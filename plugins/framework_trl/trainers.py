"""TRL's trainers, with an engine where they would have vLLM."""

import logging
from collections.abc import Mapping
from typing import Any

import trl

from framework import InferEngine
from framework_trl.generation import EngineGeneration
from framework_trl.policy import PolicyEngine
from framework_trl.sampling import SamplingSettings

logger = logging.getLogger("framework.trl")

_NO_STEP = -1  # as TRL's `_last_loaded_step`, it makes the next generation sync first


class _SamplesFromEngine:
    def __init__(
        self: Any,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *positional: Any,
        backend: str | None = None,
        engine_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        """Takes the arguments of TRL's trainer, and two more.

        `backend` names the backend. Unset, it is native, or transformers for a model that native does not run.
        `engine_options` go to `load_engine`.
        """
        # With `use_vllm`, TRL's constructor would import vLLM.
        asks_for_vllm = args is not None and args.use_vllm
        if asks_for_vllm:
            args.use_vllm = False
        try:
            super().__init__(model, reward_funcs, args, *positional, **keywords)  # type: ignore[call-arg]
        finally:
            if asks_for_vllm:
                args.use_vllm = True

        sampling = SamplingSettings(self, needs_logprobs=getattr(self, "vllm_importance_sampling_correction", False))
        self._policy = PolicyEngine(self, backend, engine_options or {}, sampling)
        self.vllm_generation = EngineGeneration(self, self._policy, sampling)
        # Every process has an engine, or a client, of its own, so none waits for another to generate.
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", _NO_STEP

    @property
    def engine(self: Any) -> InferEngine:
        """The engine, awake and with this step's weights: for a `rollout_func`, a callback, or after training."""
        if self._last_loaded_step != self.state.global_step:
            self.vllm_generation.sync_weights()
            self._last_loaded_step = self.state.global_step
        engine: InferEngine = self._policy.awake()
        return engine

    def train(self: Any, *positional: Any, **keywords: Any) -> Any:
        # The step's number does not tell when a checkpoint, or the best model, has been loaded.
        self._last_loaded_step = _NO_STEP
        try:
            return super().train(*positional, **keywords)  # type: ignore[misc]
        finally:
            self._last_loaded_step = _NO_STEP

    def evaluate(self: Any, *positional: Any, **keywords: Any) -> Any:
        self._last_loaded_step = _NO_STEP
        return super().evaluate(*positional, **keywords)  # type: ignore[misc]

    def _generate(self: Any, prompts: list[Any]) -> Any:
        """It spans all the turns of a tool loop, which so keep their prefix cache."""
        completions = super()._generate(prompts)  # type: ignore[misc]
        self._policy.sleep()
        return completions


class GRPOTrainer(_SamplesFromEngine, trl.GRPOTrainer):  # type: ignore[misc]
    """`trl.GRPOTrainer`, which also takes `backend` and `engine_options`."""

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__(*positional, **keywords)
        mode = self.args.vllm_importance_sampling_mode
        if self.loss_type == "vespo" and mode.startswith("sequence_"):
            self.vllm_importance_sampling_mode = mode.replace("sequence_", "token_")
            logger.info("the vespo loss corrects each token: using %s", self.vllm_importance_sampling_mode)


class RLOOTrainer(_SamplesFromEngine, trl.RLOOTrainer):  # type: ignore[misc]
    """`trl.RLOOTrainer`, which also takes `backend` and `engine_options`."""
