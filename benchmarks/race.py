"""Times the engines in turn, round by round, so that a machine's changing speed falls on all of them alike."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from benchmarks.errors import BenchmarkError
from benchmarks.other_runners import PERPLEXITY
from benchmarks.results import Entry, RowResult, merit
from benchmarks.rows import LIMIT, Row
from benchmarks.runner import Figures, Runner, Task, check_lengths
from benchmarks.trials import Trials
from framework.apps.bench.report import rounded
from framework.apps.bench.workloads import Workload

__all__ = ["Heat", "Lane", "Race", "Rules", "check_lengths"]

_WARM_UP_REQUESTS = 1000


@dataclass(frozen=True)
class Lane:
    entry: Entry
    runner: Runner


@dataclass(frozen=True)
class Heat:
    row: Row
    result: RowResult
    lanes: list[Lane]


@dataclass(frozen=True)
class Rules:
    rounds: int
    slow_rounds: int
    skip_below: float  # in a slow row, a peer needs this share of the best peer's trial to race at all
    drop_below: float  # and in any row this share of the best peer's first round to go on
    may_try: bool = True  # false where the trials are another model's


@dataclass
class Race:
    rules: Rules
    trials: Trials
    draw: Callable[[Workload], Task]
    on_progress: Callable[[], object]

    def run(self, heats: Sequence[Heat]) -> None:
        """Fills in the results a row at a time. An engine that fails leaves the row, and the others go on."""
        try:
            for index, heat in enumerate(heats):
                start = time.perf_counter()
                later = {lane.runner for other in heats[index + 1 :] for lane in self._needed(other)}
                self._try_variants(heat, keep=later)
                self._run_rounds(heat)
                _close(heat.lanes, keep=later)
                heat.result.seconds += time.perf_counter() - start
                self.on_progress()
        finally:
            _close(lane for heat in heats for lane in heat.lanes)

    def _untried(self, heat: Heat) -> list[Lane]:
        peers = [lane for lane in heat.lanes if lane.entry.is_peer and not lane.entry.error]
        for lane in peers:
            lane.entry.trial = self.trials.get(heat.result.name, lane.entry)
        return [lane for lane in peers if lane.entry.trial is None and len(peers) > 1 and self.rules.may_try]

    def _needed(self, heat: Heat) -> list[Lane]:
        return self._untried(heat) + self._finalists(heat)

    def _try_variants(self, heat: Heat, keep: set[Runner]) -> None:
        if not (untried := self._untried(heat)):
            return
        workload = heat.row.workload.shortened(heat.row.trial_factor)
        warm_up, task = self.draw(workload.shortened(4)), self.draw(workload)
        for index, lane in enumerate(untried):
            if _measure(heat, lane, warm_up, "warm-up") and (figures := _measure(heat, lane, task, "trial")):
                lane.entry.trial = figures
                self.trials.put(heat.result.name, lane.entry, figures)
            _close(untried[: index + 1], keep | {each.runner for each in untried[index + 1 :] + self._finalists(heat)})

    def _finalists(self, heat: Heat) -> list[Lane]:
        """Native, its references, and each peer's best variant for each unit. A peer with no trial races in all."""
        lanes, units = [lane for lane in heat.lanes if not lane.entry.error], heat.row.units
        tried = [(lane.entry, lane.entry.trial) for lane in lanes if lane.entry.trial]
        winners = []
        for (entry, trial), share in zip(tried, _shares([trial for _, trial in tried], units), strict=True):
            entry.trial_share = share
            own = [trial, *(figures for other, figures in tried if other.engine == entry.engine)]
            if _shares(own, units)[0] == 1 and (share >= self.rules.skip_below or not heat.row.slow):
                winners.append(entry)
        tried_engines = {entry.engine for entry, _ in tried}
        return [lane for lane in lanes if lane.entry.engine not in tried_engines or lane.entry in winners]

    def _run_rounds(self, heat: Heat) -> None:
        row, lanes = heat.row, self._finalists(heat)
        rounds = self.rules.slow_rounds if row.slow else self.rules.rounds
        if not rounds:
            return
        if row.unit == PERPLEXITY:
            rounds = 1  # it is the same every time
        else:
            short = row.workload.shortened(8 if row.slow else 2)
            warm_up = self.draw(replace(short, requests=min(short.requests, _WARM_UP_REQUESTS)))
            lanes = [lane for lane in lanes if lane.entry.engine == LIMIT or _measure(heat, lane, warm_up, "warm-up")]
        for index in range(rounds):
            task, first = self.draw(row.workload), index % max(1, len(lanes))  # No engine always goes first.
            for lane in lanes[first:] + lanes[:first]:
                if figures := _measure(heat, lane, task, f"round {index + 1}/{rounds}"):
                    lane.entry.rounds.append(figures)
                self.on_progress()
            lanes = [lane for lane in lanes if not lane.entry.error]
            if index == 0:
                lanes = self._without_laggards(lanes, row.units)

    def _without_laggards(self, lanes: list[Lane], units: list[str]) -> list[Lane]:
        peers = [lane for lane in lanes if lane.entry.is_peer]
        shares = _shares([lane.entry.rounds[0] for lane in peers], units)
        behind = [lane for lane, share in zip(peers, shares, strict=True) if share < self.rules.drop_below]
        return [lane for lane in lanes if lane not in behind]


def _shares(rivals: list[Figures], units: list[str]) -> list[float]:
    """Each one's share of the best, on the unit where it does best."""
    best = {unit: max((merit(unit, figures[unit]) for figures in rivals), default=0) for unit in units}
    return [max(merit(unit, figures[unit]) / best[unit] for unit in units) for figures in rivals]


def _measure(heat: Heat, lane: Lane, task: Task, stage: str) -> Figures | None:
    entry = lane.entry
    label = f"{heat.result.name}, {stage}: {entry.engine}" + (f" ({entry.variant})" if entry.variant else "")
    try:
        entry.version = entry.version or lane.runner.version()
        figures = lane.runner.measure(task)
        if absent := set(heat.row.units) - set(figures):
            raise BenchmarkError(f"it gave no {min(absent)}")
    except BenchmarkError as error:
        entry.error = str(error)
        lane.runner.close()
        print(f"{label} failed: {error}", file=sys.stderr)
        return None
    print(f"{label}: {', '.join(f'{rounded(value)} {unit}' for unit, value in figures.items())}", file=sys.stderr)
    return figures


def _close(lanes: Iterable[Lane], keep: set[Runner] | None = None) -> None:
    for lane in lanes:
        if lane.runner not in (keep or ()):
            lane.runner.close()
