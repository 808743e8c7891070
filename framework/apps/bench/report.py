"""What `framework-infer bench` found."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, Self

from framework.apps.reporting.display import printable, table
from framework.apps.reporting.records import EngineSummary, Record


class Figure(Record):
    median: float
    rounds: list[float]

    @classmethod
    def of(cls, rounds: list[float]) -> Self:
        return cls(median=statistics.median(rounds), rounds=rounds)


class Latency(Record):
    """In seconds."""

    median: float
    p99: float  # the least sample that 99% do not exceed
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self | None:
        if not samples:
            return None
        p99 = sorted(samples)[math.ceil(99 * len(samples) / 100) - 1]
        return cls(median=statistics.median(samples), p99=p99, samples=len(samples))


class WorkloadResult(Record):
    name: str
    requests: int
    figures: dict[str, Figure]  # by unit
    time_to_first_token: Latency | None
    time_between_tokens: Latency | None
    # Of the last round.
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    peak_memory_bytes: int  # resident in this process and its children


class BenchReport(Record):
    format_version: Literal[1] = 1
    engine: EngineSummary
    cpu: str
    threads: int | None
    rounds: int
    shortened_by: int
    load_seconds: float
    workloads: list[WorkloadResult]
    skipped: dict[str, str]  # what the engine refused, or there was no data for, and why
    failed: dict[str, str]

    def __str__(self) -> str:
        threads = f", threads={self.threads}" if self.threads else ""
        shortened = f", shortened {self.shortened_by} times" if self.shortened_by > 1 else ""
        lines = [
            printable(f"{self.engine}{threads}, loaded in {self.load_seconds:.1f} s"),
            printable(f"{self.cpu}; rounds: {self.rounds}{shortened}"),
        ]
        if self.workloads:
            header = ["workload", "median (range)", "first token ms (p99)", "between ms (p99)", "cached", "peak MB"]
            lines += ["", table([header, *(row for result in self.workloads for row in _rows(result))])]
        notes = [f"skipped {name}: {reason}" for name, reason in self.skipped.items()]
        notes += [f"failed {name}: {reason}" for name, reason in self.failed.items()]
        return "\n".join([*lines, *([""] if notes else []), *map(printable, notes)])


def rounded(value: float) -> str:
    """To three digits, or all that stand before the point."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _rows(result: WorkloadResult) -> list[list[str]]:
    first, *others = (
        f"{rounded(figure.median)} ({rounded(min(figure.rounds))}-{rounded(max(figure.rounds))}) {unit}"
        for unit, figure in result.figures.items()
    )
    rest = [
        _milliseconds(result.time_to_first_token),
        _milliseconds(result.time_between_tokens),
        f"{result.cached_tokens / max(1, result.prompt_tokens):.0%}",
        f"{result.peak_memory_bytes / 1e6:,.0f}",
    ]
    return [[result.name, first, *rest], *(["", other, *[""] * len(rest)] for other in others)]


def _milliseconds(latency: Latency | None) -> str:
    return "-" if latency is None else f"{rounded(1000 * latency.median)} ({rounded(1000 * latency.p99)})"
