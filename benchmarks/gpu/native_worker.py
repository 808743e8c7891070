"""The native engine, through its public API."""

import time
from typing import Any

from benchmarks.workers.protocol import serve
from framework import InferRequest, RequestConfig, load_engine


class NativeWorker:
    def __init__(self, folder: str, device: str, batch_invariant: bool) -> None:
        self._engine = load_engine(folder, "native", device=device, batch_invariant=batch_invariant)

    def version(self) -> str:
        info = self._engine.info
        return f"{info.version} ({info.dtype}, {info.kernels} kernels)"

    def generate(self, prompts: list[list[int]], lengths: list[int], seconds: float | None) -> tuple[float, Any]:
        start = time.perf_counter()
        requests = [InferRequest(prompt_token_ids=prompt) for prompt in prompts]
        configs = [RequestConfig(max_tokens=length, temperature=0, ignore_eos=True) for length in lengths]
        responses = self._engine.infer(requests, configs, use_tqdm=False)
        return time.perf_counter() - start, [len(response.choices[0].token_ids) for response in responses]


if __name__ == "__main__":
    serve(NativeWorker)
