"""Races the engines on one checkpoint. Each takes the whole GPU, so it runs all its rows before the next one loads."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.checkpoint import vocab_size
from benchmarks.gpu.rows import RELOAD_SECONDS, RELOAD_TARGET, ROWS, Fixed, Reload, Tasks
from benchmarks.race import Heat, Lane, Race, Rules
from benchmarks.results import NATIVE, Entry, Results, RowResult
from benchmarks.rows import LIMIT, Row
from benchmarks.runner import OUTPUT_TOKENS, Pool, Runner, Worker
from benchmarks.trials import Trials
from benchmarks.variants import VLLM_ENVIRONMENT
from framework.apps.bench.workloads import OUTPUT_RATE, SECONDS

_DEFAULT = "native, default"
_INVARIANT_SHARE = 0.9  # of the default's speed


@dataclass
class Lineup:
    folder: Path
    device: str
    results: Results
    rounds: int
    patience: float  # transformers' batches are stopped at this many times the native engine's time; 0 never stops them
    on_progress: Callable[[], object]
    _pool: Pool = field(default_factory=Pool)

    def run(self, bandwidth: float | None, token_bytes: int, vllm_python: Path | None) -> None:
        rows = {name: self._add_row(name, row, row.targets) for name, row in ROWS.items()}
        timed = {name: result for name, result in rows.items() if name != "second load"}
        with contextlib.closing(self._native()) as native:
            references = [("second load", RELOAD_TARGET, Fixed({SECONDS: RELOAD_SECONDS}))]
            if bandwidth:
                limit = {OUTPUT_RATE: bandwidth / token_bytes, "GB/s of rated memory bandwidth": bandwidth / 1e9}
                references.append(("decode", LIMIT, Fixed(limit)))
            heats = {name: _heat(name, result, NATIVE, {"": native}) for name, result in timed.items()}
            heats = {"second load": _heat("second load", rows["second load"], NATIVE, {"": Reload(native)}), **heats}
            for name, engine, runner in references:
                heats[name].lanes.extend(_heat(name, rows[name], engine, {"": runner}).lanes)
            self._race(list(heats.values()))

        invariant, later = self._native(batch_invariant=True), []
        for name, result in timed.items():
            own = self._add_row(f"batch-invariant {name}", ROWS[name], {_DEFAULT: _INVARIANT_SHARE})
            own.entries.append(result.entries[0].model_copy(update={"engine": _DEFAULT}))
            later.append(_heat(name, own, NATIVE, {"": invariant}))
        self._race(later)

        self._race([_heat(name, each, "transformers", self._transformers(name, each)) for name, each in timed.items()])
        if vllm_python is None:
            rows["batch"].missing["vllm"] = "--vllm-python names an environment that has it"
            return
        settings = {"folder": str(self.folder), "arguments": {"dtype": "bfloat16"}}
        vllm = self._pool.worker(vllm_python, "vllm_worker", VLLM_ENVIRONMENT, **settings)
        self._race([_heat(name, result, "vllm", {"": vllm}) for name, result in timed.items()])

    def _add_row(self, name: str, row: Row, targets: Mapping[str, float]) -> RowResult:
        self.results.rows.append(RowResult(name=name, units=row.units, targets=dict(targets)))
        return self.results.rows[-1]

    def _race(self, heats: list[Heat]) -> None:
        rules = Rules(self.rounds, self.rounds, skip_below=0, drop_below=0, may_try=False)
        no_trials = Trials(self.folder / "trials.json", self.results.cpu, self.results.threads, self.results.model)
        Race(rules, no_trials, Tasks(vocab_size(self.folder)).draw, self.on_progress).run(heats)

    def _native(self, batch_invariant: bool = False) -> Worker:
        options = {"device": self.device, "batch_invariant": batch_invariant}
        return self._pool.worker(Path(sys.executable), "native_worker", model=str(self.folder), options=options)

    def _transformers(self, name: str, result: RowResult) -> dict[str, Runner]:
        settings = {"folder": str(self.folder), "threads": self.results.threads, "device": self.device}
        worker = self._pool.worker(Path(sys.executable), "transformers_worker", None, dtype="bfloat16", **settings)
        if ROWS[name].workload.requests == 1:
            return {"generate": worker}
        limit = {}
        if self.patience and (ours := result.best(NATIVE, OUTPUT_RATE)):
            limit["seconds"] = self.patience * ours.median(OUTPUT_TOKENS) / ours.median(OUTPUT_RATE)
        return {
            "generate": worker.called_with(**limit),
            "continuous batching": worker.called_with(continuous=True, **limit),
        }


def _heat(name: str, result: RowResult, engine: str, variants: Mapping[str, Runner]) -> Heat:
    row = ROWS[name]
    lanes = [Lane(Entry(engine=engine, variant=each, is_peer=engine in row.peers), variants[each]) for each in variants]
    result.entries += [lane.entry for lane in lanes]
    return Heat(row, result, lanes)
