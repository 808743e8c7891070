"""What TRL's trainers call as `vllm_generation`."""

import contextlib
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers.image_transforms import convert_to_rgb

from framework import InferRequest
from framework_trl.policy import PolicyEngine
from framework_trl.sampling import SamplingSettings


class Completions(NamedTuple):
    """One row for each prompt, in the order in which TRL unpacks them."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[list[float]]]  # each token's, in a list of one
    logprob_token_ids: list[list[list[int]]]
    sampling_mask: list[list[list[int]]] | None


def _as_trained(image: Any) -> Any:
    """In the colours that the trainer's processor will see. Releases of transformers differ on transparency."""
    is_plain = getattr(image, "mode", None) is None or (image.mode == "RGB" and not image.has_transparency_data)
    return image if is_plain else convert_to_rgb(image)


class EngineGeneration:
    def __init__(self, trainer: Any, policy: PolicyEngine, sampling: SamplingSettings) -> None:
        self._trainer = trainer
        self._policy = policy
        self._sampling = sampling
        self._calls: Counter[bool] = Counter()  # since the last sync, in training and in evaluation

    @property
    def llm(self) -> SimpleNamespace:
        """Where TRL's tool loop looks for the context length."""
        config = SimpleNamespace(max_model_len=self._policy.awake().max_model_len or math.inf)
        return SimpleNamespace(llm_engine=SimpleNamespace(model_config=config))

    def sync_weights(self) -> None:
        self._policy.sync()
        self._calls.clear()

    def generate(
        self,
        prompts: list[list[int]],
        images: Sequence[Sequence[Any] | None] | None = None,
        num_generations: int = 1,
        profiler: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Completions:
        """Each prompt is already there `num_generations` times, but a group may be split between processes."""
        engine = self._policy.awake()
        fields = self._sampling.fields_for(engine)
        requests: list[InferRequest] = []
        configs: list[dict[str, Any]] = []
        for (prompt, own_images), rows in itertools.groupby(zip(prompts, images or [None] * len(prompts), strict=True)):
            requests.append(InferRequest(prompt_token_ids=prompt, images=list(map(_as_trained, own_images or ()))))
            configs.append(fields | {"n": len(list(rows)), "seed": self._seed(len(configs))})
        self._calls[self._trainer.model.training] += 1
        with profiler or contextlib.nullcontext():
            responses = engine.infer(requests, configs, use_tqdm=False) if requests else []

        choices = [choice for response in responses for choice in response.choices]
        ids = [list(choice.token_ids) for choice in choices]
        logprobs = [
            [[token.logprob] for token in choice.logprobs.content]
            if choice.logprobs
            else [[math.nan] for _ in choice.token_ids]
            for choice in choices
        ]
        masks = [list(choice.sampling_mask) for choice in choices] if fields.get("return_sampling_mask") else None
        return Completions(prompts, ids, logprobs, [[[token] for token in row] for row in ids], masks)

    def _seed(self, request_number: int) -> int:
        """From the place in the run, so neither evaluating nor resuming from a checkpoint changes later rollouts."""
        trainer, is_training = self._trainer, self._trainer.model.training
        step = (trainer.state.global_step, is_training, self._calls[is_training])
        place = (self._sampling.seed, *step, trainer.accelerator.process_index, request_number)
        return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())
