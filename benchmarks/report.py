"""Prints stored results as Markdown, and draws their chart."""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.chart import as_svg
from benchmarks.errors import BenchmarkError
from benchmarks.other_runners import PERPLEXITY
from benchmarks.peers import PEER_NAMES
from benchmarks.results import NATIVE, Entry, Results, RowResult
from benchmarks.rows import BEST_PEER, LIMIT
from benchmarks.runner import STOPPED
from framework.apps.bench.report import rounded

_MB = 10**6
_OVERHEAD_ALLOWANCE_MB = 600


def as_markdown(results: Results) -> str:
    sections = [f"{results.model} on {results.cpu}, {results.threads} threads. Median (min-max, rounds)."]
    sections += [_figures_table(results), _targets_table(results), _settings_table(results), *_notes(results)]
    return "\n\n".join(sections)


def _figures_table(results: Results) -> str:
    entered = {entry.engine for row in results.rows for entry in row.entries}
    engines = [engine for engine in (NATIVE, *PEER_NAMES, LIMIT) if engine in entered]
    rows = [
        [f"{row.name}, {unit}", *(_cell(row, engine, unit) for engine in engines)]
        for row in results.rows
        for unit in row.units
    ]
    return _table(["", *engines], rows)


def _cell(row: RowResult, engine: str, unit: str) -> str:
    if entry := row.best(engine, unit):
        return _spread(entry, unit)
    entries = [entry for entry in row.entries if entry.engine == engine]
    if shares := [entry.trial_share for entry in entries if entry.trial_share and not entry.error]:
        return f"trial only: {max(shares):.2f}x the best peer"
    return "failed" if any(entry.error for entry in entries) else ""


def _spread(entry: Entry, unit: str) -> str:
    values = entry.values(unit)
    if unit == PERPLEXITY:
        return f"{values[0]:.4f}"
    spread = f"{rounded(min(values))}-{rounded(max(values))}, " if len(values) > 1 else ""
    return f"{'< ' * bool(entry.values(STOPPED))}{rounded(entry.median(unit))} ({spread}{len(values)})"


def _targets_table(results: Results) -> str:
    rows = []
    for row in results.rows:
        for unit in row.units:
            for name in dict.fromkeys([*row.targets, LIMIT]):
                other, ratio = row.best(name, unit), row.ratio(name, unit)
                if other is None or ratio is None:
                    continue
                against = f"{other.engine}: {_spread(other, unit)}"
                aim = [f"{row.targets[name]:.2f}", row.verdict(name, unit)] if name in row.targets else ["", ""]
                rows.append([f"{row.name}, {unit}", against, f"{'> ' * bool(other.values(STOPPED))}{ratio:.3f}", *aim])
    return _table(["", f"against ({BEST_PEER} first)", "native's lead", "target", ""], rows)


def _settings_table(results: Results) -> str:
    rows = [
        [row.name, entry.engine, entry.version or "", entry.variant]
        for row in results.rows
        for entry in row.entries
        if entry.rounds and entry.version and entry.engine != LIMIT
    ]
    return _table(["", "engine", "version", "settings"], rows)


def _notes(results: Results) -> list[str]:
    probes = [figures for row in results.rows for e in row.entries if e.engine == LIMIT for figures in e.rounds]
    notes = []
    if probes:
        units = [unit for unit in probes[0] if "tokens" not in unit]
        medians = (f"{rounded(statistics.median(probe[unit] for probe in probes))} {unit}" for unit in units)
        notes.append(f"Limits: {', '.join(medians)}.")
    if results.trials_model != results.model:
        notes.append(f"The peers' settings were chosen in trials on {results.trials_model}.")
    if memory := results.memory:
        weights, kv = memory.weight_bytes / _MB, memory.kv_bytes / _MB
        notes.append(
            f"Native's peak memory: {memory.peak_bytes / _MB:,.0f} MB. Allowance: "
            f"{weights + kv + _OVERHEAD_ALLOWANCE_MB:,.0f} MB ({weights:,.0f} weights + {kv:,.0f} KV + "
            f"{_OVERHEAD_ALLOWANCE_MB})."
        )
    for row in results.rows:
        notes += [f"{row.name}: {engine} is missing: {remedy}." for engine, remedy in row.missing.items()]
        failures = [(entry, entry.error.strip().splitlines()[-1]) for entry in row.entries if entry.error]
        notes += [f"{row.name}: {entry.engine} {entry.variant} failed: {reason}" for entry, reason in failures]
    return notes


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files that `python -m benchmarks --json` wrote")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG chart of the ratios here")
    args = parser.parse_args()
    try:
        races = [Results.read(path) for path in args.results]
        if args.chart:
            args.chart.write_text(as_svg(races), encoding="utf-8")
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
    print("\n\n".join(map(as_markdown, races)))


if __name__ == "__main__":
    main()
