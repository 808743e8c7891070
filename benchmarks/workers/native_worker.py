"""The native engine, through its public API."""

import math
import time
from pathlib import Path
from typing import Any

from benchmarks.workers.protocol import Job, Result, serve
from framework import InferRequest, RequestConfig, load_engine


class NativeWorker:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._engine: Any = load_engine(model, backend="native", generation_config="neutral", **options)

    def version(self) -> str:
        info = self._engine.info
        return f"{info.version} ({info.dtype}, {info.kernels} kernels)"

    def run(self, job: Job) -> Result:
        self._engine.flush_cache()
        start = time.perf_counter()
        requests = [InferRequest(prompt_token_ids=prompt) for prompt in job["prompts"]]
        config = RequestConfig(
            max_tokens=job["max_tokens"],
            temperature=job["temperature"],
            top_p=job["top_p"],
            ignore_eos=not job["stop_ids"],
            stop_token_ids=job["stop_ids"],
            n=job["samples"],
            logprobs=job["logprobs"],
        )
        configs = [config.model_copy(update={"max_tokens": length}) for length in job["lengths"] or ()]
        responses = self._engine.infer(requests, configs or config, use_tqdm=False)
        seconds = time.perf_counter() - start
        timings = responses[0].timings  # its clock starts later than this one
        return Result(
            seconds=seconds,
            lengths=[len(choice.token_ids) for response in responses for choice in response.choices],
            first_token_seconds=seconds - (timings.total_time - timings.time_to_first_token),
        )

    def perplexity(self, texts: list[str]) -> float:
        rows = [self._engine.tokenize(text) for text in texts]
        scores = self._engine.score([(ids[:1], ids[1:]) for ids in rows])
        return math.exp(-sum(score.logprob for score in scores) / sum(len(ids) - 1 for ids in rows))

    def memory(self) -> dict[str, int]:
        # Unlike getrusage's figure, VmHWM does not inherit the peak of the parent process.
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        stats = self._engine.stats()
        peak_bytes = int(status["VmHWM"].split()[0]) * 1024
        return {"peak_bytes": peak_bytes, "weight_bytes": stats.weight_bytes, "kv_bytes": stats.kv_bytes}


if __name__ == "__main__":
    serve(NativeWorker)
