"""Measurements over the responses of `infer`."""

import copy
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from framework.contract.errors import InvalidRequestError
from framework.contract.responses import ChatCompletionResponse, Timings, UsageInfo


class Metric(ABC):
    _states: Mapping[str, Callable[[], Any]] = {}

    @abstractmethod
    def update(self, response: ChatCompletionResponse) -> None:
        """Called once for each request that finishes, streamed or not, on the caller's thread."""

    @abstractmethod
    def compute(self) -> dict[str, Any]: ...

    def add_state(self, name: str, default: Any = None, default_factory: Callable[[], Any] | None = None) -> None:
        """Sets an attribute that `reset` restores, as in ms-swift."""
        if default is not None and default_factory is not None:
            raise InvalidRequestError("give at most one of default and default_factory")
        make = default_factory or functools.partial(copy.deepcopy, default)
        self._states = {**self._states, name: make}
        setattr(self, name, make())

    def reset(self) -> None:
        """Forgets every update."""
        for name, make in self._states.items():
            setattr(self, name, make())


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
