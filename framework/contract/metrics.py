"""Measurements over the responses of `infer`."""

import time
from abc import ABC, abstractmethod
from statistics import fmean
from typing import Any

from framework.contract import ms_swift
from framework.contract.responses import ChatCompletionResponse, Timings, UsageInfo


class Metric(ms_swift.MetricStates, ABC):
    @abstractmethod
    def update(self, response: ChatCompletionResponse) -> None:
        """Called once for each request that finishes, streamed or not, on the caller's thread."""

    @abstractmethod
    def compute(self) -> dict[str, Any]: ...


class InferStats(Metric):
    """Token counts and rates. The clock starts at construction or `reset`; times are means, in seconds."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._start = time.perf_counter()
        self._seen: dict[str, tuple[UsageInfo, Timings | None]] = {}

    def update(self, response: ChatCompletionResponse) -> None:
        self._seen[response.id] = response.usage, response.timings

    def compute(self) -> dict[str, Any]:
        runtime = time.perf_counter() - self._start
        seen = list(self._seen.values())
        generated = sum(usage.completion_tokens for usage, _ in seen)
        timings = [timing for _, timing in seen if timing is not None]
        gaps = [timing.time_between_tokens for timing in timings if timing.time_between_tokens is not None]
        return {
            "num_prompt_tokens": sum(usage.prompt_tokens for usage, _ in seen),
            "num_generated_tokens": generated,
            "num_cached_tokens": sum(usage.prompt_tokens_details.cached_tokens for usage, _ in seen),
            "num_samples": len(seen),
            "runtime": runtime,
            "samples/s": len(seen) / runtime,
            "tokens/s": generated / runtime,
            "time_to_first_token": fmean(timing.time_to_first_token for timing in timings) if timings else None,
            "time_between_tokens": fmean(gaps) if gaps else None,
        }
