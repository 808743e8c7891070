"""What the standalone benchmarks share: timing sides in turn, summing the rounds up, and their commands' form."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from benchmarks.errors import BenchmarkError
from framework import InferError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Timed(Generic[Result]):
    seconds: float
    cpu_seconds: float  # this process's
    result: Result


def timed(work: Callable[[], Result], before: Callable[[], object] = lambda: None) -> Timed[Result]:
    """`before`, such as flushing a cache, is not timed."""
    before()
    start, start_cpu = time.perf_counter(), time.process_time()
    result = work()
    return Timed(time.perf_counter() - start, time.process_time() - start_cpu, result)


def in_turns(
    sides: Mapping[str, Callable[[], Result]],
    rounds: int,
    *,
    before: Callable[[], object] = lambda: None,
    warm_up: bool = True,
) -> dict[str, list[Timed[Result]]]:
    """Each side's rounds. Another side goes first in each, so that a machine's drift favours none."""
    names, runs = list(sides), {name: list[Timed[Result]]() for name in sides}
    for name in names if warm_up else ():
        timed(sides[name], before)
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(timed(sides[name], before))
    return runs


def median_seconds(runs: Sequence[Timed[Result]]) -> float:
    return statistics.median(run.seconds for run in runs)


@dataclass(frozen=True)
class Ratio:
    """Of two sides' seconds, round by round, so that a slow spell of the machine cancels out."""

    rounds: Sequence[float]

    @classmethod
    def of(cls, above: Sequence[Timed[Result]], below: Sequence[Timed[Result]]) -> "Ratio":
        return cls([one.seconds / other.seconds for one, other in zip(above, below, strict=True)])

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def __str__(self) -> str:
        return f"{self.median:.3f} ({min(self.rounds):.3f} to {max(self.rounds):.3f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def add_counts(parser: argparse.ArgumentParser, **defaults: int) -> None:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("it must be at least 1")
        return int(text)

    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=count, default=default, help="default: %(default)s")


def run_command(
    parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], object], *expected: type[Exception]
) -> None:
    """Reports a failure in one line."""
    failures: tuple[type[Exception], ...] = (BenchmarkError, InferError, *expected)
    try:
        run(parser.parse_args())
    except failures as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
