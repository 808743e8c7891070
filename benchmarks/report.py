"""Presents one run as Markdown or JSON."""

import json
from dataclasses import asdict, dataclass

from benchmarks.memory import MB, OVERHEAD_ALLOWANCE_BYTES, Memory
from benchmarks.race import Entry
from benchmarks.variants import NATIVE
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Report:
    model: str
    cpu: str
    threads: int
    rounds: int
    workloads: list[Workload]
    versions: dict[str, str]
    missing: dict[str, str]
    entries: list[Entry]
    memory: Memory | None

    def winner(self, engine: str, workload: Workload) -> Entry:
        finalists = [e for e in self.entries if e.engine == engine and e.workload == workload and e.rates]
        return max(finalists, key=lambda entry: entry.median)

    def ratios(self, workload: Workload) -> dict[str, float]:
        """Native's median over each peer's: above 1, native is faster."""
        peers = {engine: self.winner(engine, workload).median for engine in self.versions if engine != NATIVE}
        if NATIVE not in self.versions or not peers:
            return {}
        peers["best peer"] = max(peers.values())
        return {peer: self.winner(NATIVE, workload).median / median for peer, median in peers.items()}


def as_markdown(report: Report) -> str:
    sections = [
        f"{report.model} on {report.cpu}, {report.threads} threads. Median (min-max) of {report.rounds} rounds.",
        _speed_table(report),
        _settings_table(report),
        *(f"{engine} is missing: {remedy}." for engine, remedy in report.missing.items()),
    ]
    if memory := report.memory:
        sections.append(
            f"Native's peak memory: {memory.peak_bytes / MB:,.0f} MB. Allowance: {memory.allowance_bytes / MB:,.0f} MB "
            f"({memory.weight_bytes / MB:,.0f} weights + {memory.kv_bytes / MB:,.0f} KV + "
            f"{OVERHEAD_ALLOWANCE_BYTES // MB})."
        )
    return "\n\n".join(sections)


def as_json(report: Report) -> str:
    document = {name: getattr(report, name) for name in ("model", "cpu", "threads", "rounds", "versions", "missing")}
    document["workloads"] = [
        {
            **asdict(workload),
            "engines": {engine: _engine_results(report, engine, workload) for engine in report.versions},
            "native_ratios": report.ratios(workload),
        }
        for workload in report.workloads
    ]
    if memory := report.memory:
        document["memory"] = {**asdict(memory), "allowance_bytes": memory.allowance_bytes}
    return json.dumps(document, indent=2) + "\n"


def _engine_results(report: Report, engine: str, workload: Workload) -> dict[str, object]:
    winner = report.winner(engine, workload)
    variants = {
        entry.variant: {"trial_rates": entry.trial_rates, "rates": entry.rates}
        for entry in report.entries
        if entry.engine == engine and entry.workload == workload
    }
    return {"median": winner.median, "best_variant": winner.variant, "variants": variants}


def _speed_table(report: Report) -> str:
    rows = [[engine, *(_spread(report.winner(engine, w)) for w in report.workloads)] for engine in report.versions]
    ratios = [report.ratios(workload) for workload in report.workloads]
    rows += [[f"native / {peer}", *(f"{column[peer]:.2f}x" for column in ratios)] for peer in ratios[0]]
    return _table(["", *(f"{w.name}, {w.counted} tokens/s" for w in report.workloads)], rows)


def _settings_table(report: Report) -> str:
    rows = [
        [engine, version, *(report.winner(engine, workload).variant for workload in report.workloads)]
        for engine, version in report.versions.items()
    ]
    return _table(["", "version", *(f"settings for {workload.name}" for workload in report.workloads)], rows)


def _spread(entry: Entry) -> str:
    digits = 1 if entry.median < 100 else 0
    return f"{entry.median:,.{digits}f} ({min(entry.rates):,.{digits}f}-{max(entry.rates):,.{digits}f})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
