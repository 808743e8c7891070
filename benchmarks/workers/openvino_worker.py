"""OpenVINO GenAI's continuous batching, on a GGUF file."""

import time
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.workers.protocol import Job, Result, serve


class OpenVinoWorker:
    def __init__(
        self, gguf: str, scheduler: dict[str, Any], properties: dict[str, Any], generation: dict[str, Any]
    ) -> None:
        scheduler_config = openvino_genai.SchedulerConfig()
        for name, value in scheduler.items():
            setattr(scheduler_config, name, value)
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(gguf, scheduler_config, "CPU", properties)
        self._generation = generation

    def version(self) -> str:
        return f"GenAI {openvino_genai.__version__}"

    def run(self, job: Job) -> Result:
        start = time.perf_counter()
        settings = {"max_new_tokens": job["max_tokens"], "ignore_eos": not job["stop_ids"], **self._generation}
        if job["stop_ids"]:
            settings |= {"stop_token_ids": set(job["stop_ids"]), "eos_token_id": job["stop_ids"][0]}
        if job["temperature"]:
            settings |= {"do_sample": True, "temperature": job["temperature"], "top_p": job["top_p"]}
        config = openvino_genai.GenerationConfig(**settings)
        inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in job["prompts"]]
        # Given ids, the pipeline returns ids: unlike native, it does not pay for making text.
        results = self._pipeline.generate(inputs, [config] * len(inputs))
        return Result(
            seconds=time.perf_counter() - start,
            lengths=[len(result.m_generation_ids[0]) for result in results],
            first_token_seconds=results[0].perf_metrics.get_ttft().mean / 1000 if job["times_first_token"] else None,
        )


if __name__ == "__main__":
    serve(OpenVinoWorker)
