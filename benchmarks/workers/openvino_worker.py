"""OpenVINO GenAI's continuous batching, on a GGUF file."""

import time
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.workers.protocol import serve


class OpenVinoWorker:
    def __init__(self, gguf: str, scheduler: dict[str, Any], properties: dict[str, Any]) -> None:
        scheduler_config = openvino_genai.SchedulerConfig()
        for name, value in scheduler.items():
            setattr(scheduler_config, name, value)
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(gguf, scheduler_config, "CPU", properties)

    def version(self) -> str:
        return f"GenAI {openvino_genai.__version__}"

    def generate(self, prompts: list[list[int]], output_tokens: int) -> tuple[float, list[int]]:
        start = time.perf_counter()
        config = openvino_genai.GenerationConfig(max_new_tokens=output_tokens, do_sample=False, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        # Given ids, the pipeline returns ids: unlike native, it does not pay for making text.
        results = self._pipeline.generate(inputs, [config] * len(inputs))
        seconds = time.perf_counter() - start
        return seconds, [len(result.m_generation_ids[0]) for result in results]


if __name__ == "__main__":
    serve(OpenVinoWorker)
