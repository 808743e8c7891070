"""vLLM's offline engine, at its defaults. It imports nothing of this project, so it can have its own environment."""

import os
import time
from typing import Any

from benchmarks.workers.protocol import serve


class VllmWorker:
    def __init__(self, folder: str, device: str) -> None:
        """vLLM's build decides the device."""
        os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        import vllm

        self._vllm = vllm
        self._engine = vllm.LLM(folder, dtype="bfloat16")

    def version(self) -> str:
        return str(self._vllm.__version__)

    def generate(self, prompts: list[list[int]], lengths: list[int], seconds: float | None) -> tuple[float, Any]:
        start = time.perf_counter()
        settings = [self._vllm.SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for length in lengths]
        results = self._engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return time.perf_counter() - start, [len(result.outputs[0].token_ids) for result in results]


if __name__ == "__main__":
    serve(VllmWorker)
