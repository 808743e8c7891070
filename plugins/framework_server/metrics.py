"""What /metrics reports. Each app has its own registry, so that several can share a process."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from framework import EngineStats, Pooled, UsageInfo

_PREFIX = "framework_infer"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_ENGINE_GAUGES = {
    "running": "Choices that the engine is writing.",
    "waiting": "Requests that wait in the engine.",
    "used_blocks": "KV blocks held by live requests.",
    "cached_blocks": "Free KV blocks that are kept for their prefix.",
    "total_blocks": "KV blocks in the pool.",
    "preemptions": "Times that a sequence has had to give its blocks back.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace=_PREFIX, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace=_PREFIX, registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests with a body; 499 is a client that left.", "route", "status")
        self.request_seconds = histogram("request_seconds", "Time to answer a request in full.")
        self.first_chunk_seconds = histogram("time_to_first_token_seconds", "Time to a stream's first chunk.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._cached_tokens = counter("cached_tokens", "Those of them that came from the cache.")
        self._completion_tokens = counter("completion_tokens", "Output tokens of finished requests.")

    def count(self, usage: UsageInfo) -> None:
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.prompt_tokens_details.cached_tokens)
        self._completion_tokens.inc(usage.completion_tokens)

    def count_pooled(self, results: Sequence[Pooled]) -> None:
        self._prompt_tokens.inc(sum(each.prompt_tokens for each in results))
        self._cached_tokens.inc(sum(each.cached_tokens for each in results))

    def render(self, *, queued: int, healthy: bool, stats: EngineStats | None) -> bytes:
        """The gauges are made anew, so that an engine with no stats has none rather than stale ones."""
        gauges = {
            "queued_choices": ("Choices that count against --max-queue.", queued),
            "healthy": ("1 while /health passes.", healthy),
            **{f"engine_{name}": (text, getattr(stats, name)) for name, text in _ENGINE_GAUGES.items() if stats},
        }
        now = CollectorRegistry()
        for name, (text, value) in gauges.items():
            Gauge(name, text, namespace=_PREFIX, registry=now).set(value)
        return generate_latest(self._registry) + generate_latest(now)
