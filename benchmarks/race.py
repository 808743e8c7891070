"""Times the engines in turn, round by round, so that a machine's changing speed falls on all of them alike."""

import random
import statistics
import sys
from dataclasses import dataclass, field

from benchmarks.errors import BenchmarkError
from benchmarks.runner import Runner
from benchmarks.workloads import Workload

# Trials as (how many times shorter than the workload, share of its engine's best rate that a variant needs to stay).
# The first wakes each variant up and the second drops the hopeless ones cheaply. The last is also the warm-up. Its
# margin is wide because one timing is noisy: close variants all run in the rounds, and the best median is reported.
_TRIALS = ((16, 0.0), (8, 0.5), (1, 0.85))


@dataclass(eq=False)
class Entry:
    """One variant of one engine on one workload. Rates are in tokens per second."""

    engine: str
    variant: str
    workload: Workload
    runner: Runner
    trial_rates: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.rates)


def race(entries: list[Entry], rounds: int, vocab_size: int) -> None:
    """Fills in each entry's rates. Those that a trial drops get none."""
    rng = random.Random(0)
    heats = [
        _run_trials([entry for entry in entries if entry.workload == workload], vocab_size, rng)
        for workload in dict.fromkeys(entry.workload for entry in entries)
    ]
    for entry in entries:
        if not any(entry.runner is finalist.runner for heat in heats for finalist in heat):
            entry.runner.close()
    for index in range(rounds):
        for heat in heats:
            workload = heat[0].workload
            prompts = workload.random_prompts(vocab_size, rng)
            first = index % len(heat)  # No engine always goes first.
            for entry in heat[first:] + heat[:first]:
                entry.rates.append(_measure(entry, workload, prompts, f"round {index + 1}/{rounds}"))


def _run_trials(heat: list[Entry], vocab_size: int, rng: random.Random) -> list[Entry]:
    for factor, needed_share in _TRIALS:
        workload = heat[0].workload.shortened(factor)
        prompts = workload.random_prompts(vocab_size, rng)
        best: dict[str, float] = {}
        for entry in heat:
            entry.trial_rates.append(_measure(entry, workload, prompts, f"trial at 1/{factor} length"))
            best[entry.engine] = max(best.get(entry.engine, 0.0), entry.trial_rates[-1])
        heat = [entry for entry in heat if entry.trial_rates[-1] >= needed_share * best[entry.engine]]
    return heat


def _measure(entry: Entry, workload: Workload, prompts: list[list[int]], stage: str) -> float:
    label = f"{workload.name}, {entry.engine} ({entry.variant})"
    try:
        seconds, lengths = entry.runner.generate(prompts, workload.output_tokens)
        check_lengths(workload, lengths)
    except BenchmarkError as error:
        raise BenchmarkError(f"{label}: {error}") from error
    rate = workload.tokens_per_second(seconds)
    print(f"{stage}: {label}: {rate:,.1f} tokens/s", file=sys.stderr)
    return rate


def check_lengths(workload: Workload, lengths: list[int]) -> None:
    if lengths != [workload.output_tokens] * workload.requests:
        raise BenchmarkError(f"expected {workload.requests} outputs of {workload.output_tokens} tokens, got {lengths}")
