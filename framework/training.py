"""What a training loop needs beside the engine. docs/training.md says what each name is for."""

from framework.pipeline.loading.adapter_weights import adapter_weights
from framework.pipeline.loading.named_tensors import named_weights
from framework.runtime.padding import PaddedBatch, pad_batch
from framework.runtime.rollouts import Rollout

__all__ = ["PaddedBatch", "Rollout", "adapter_weights", "named_weights", "pad_batch"]
