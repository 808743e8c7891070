"""The native engine, through its public API."""

import time
from pathlib import Path
from typing import Any

from benchmarks.workers.protocol import serve
from framework import InferRequest, RequestConfig, load_engine


class NativeWorker:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._engine: Any = load_engine(model, backend="native", **options)

    def version(self) -> str:
        info = self._engine.info
        return f"{info.version} ({info.dtype}, {info.kernels} kernels)"

    def generate(self, prompts: list[list[int]], output_tokens: int) -> tuple[float, list[int]]:
        self._engine.flush_cache()
        start = time.perf_counter()
        requests = [InferRequest(prompt_token_ids=prompt) for prompt in prompts]
        config = RequestConfig(max_tokens=output_tokens, temperature=0, ignore_eos=True)
        responses = self._engine.infer(requests, config, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(response.usage.prompt_tokens_details.cached_tokens for response in responses):
            raise RuntimeError("the prefix cache served part of a prompt, but the workloads are defined cold")
        return seconds, [len(response.choices[0].token_ids) for response in responses]

    def memory(self) -> dict[str, int]:
        # Unlike getrusage's figure, VmHWM does not inherit the peak of the parent process.
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        stats = self._engine.stats()
        peak_bytes = int(status["VmHWM"].split()[0]) * 1024
        return {"peak_bytes": peak_bytes, "weight_bytes": stats.weight_bytes, "kv_bytes": stats.kv_bytes}


if __name__ == "__main__":
    serve(NativeWorker)
