"""Runs the engines one after another, since each takes the whole GPU."""

import contextlib
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.workloads import WARM_UPS, WORKLOADS, Job
from benchmarks.worker_process import WorkerProcess

NATIVE, INVARIANT, VLLM = "native", "native, batch-invariant", "vLLM"
TRANSFORMERS = ("transformers, generate", "transformers, continuous batching")
ENGINES: dict[str, tuple[str, dict[str, Any]]] = {
    NATIVE: ("native_worker", {"batch_invariant": False}),
    INVARIANT: ("native_worker", {"batch_invariant": True}),
    TRANSFORMERS[0]: ("transformers_worker", {"continuous": False}),
    TRANSFORMERS[1]: ("transformers_worker", {"continuous": True}),
    VLLM: ("vllm_worker", {}),
}


@dataclass
class Rates:
    """Output tokens a second, in each round."""

    values: list[float] = field(default_factory=list)
    stopped: bool = False  # a run was cut short, so its true rate is lower than the one given

    @property
    def median(self) -> float:
        return statistics.median(self.values)


@dataclass
class Result:
    version: str = ""
    rates: dict[str, Rates] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Contest:
    folder: Path
    vocab_size: int
    device: str
    pythons: dict[str, Path]  # by engine
    patience: float  # transformers' batch is stopped at this many times the native engine's time; 0 lets it finish

    def run(self, rounds: int) -> dict[str, Result]:
        results = {engine: Result() for engine in self.pythons}
        for number in range(rounds):
            limit = None
            for engine, result in results.items():
                try:
                    seconds = self._turn(engine, result, number, limit)
                except BenchmarkError as error:  # the other engines' figures still stand
                    result.error = str(error)
                    print(f"{engine}: {error}", file=sys.stderr)
                    continue
                if engine == NATIVE and self.patience:
                    limit = self.patience * seconds
        return results

    def _turn(self, engine: str, result: Result, number: int, limit: float | None) -> float:
        """Returns the seconds that the batch took."""
        module, settings = ENGINES[engine]
        worker = WorkerProcess(
            self.pythons[engine], module, package="gpu", folder=str(self.folder), device=self.device, **settings
        )
        with contextlib.closing(worker):
            result.version = worker.version()
            for index, warm_up in enumerate(WARM_UPS):
                _time(worker, warm_up.job(self.vocab_size, f"warm-up {index}"), None)
            for name, workload in WORKLOADS.items():
                job = workload.job(self.vocab_size, f"{name} {number}")
                seconds, finished = _time(worker, job, limit if name == "batch" else None)
                rates = result.rates.setdefault(name, Rates())
                rates.values.append(sum(job.lengths) / seconds)
                rates.stopped |= not finished
                print(f"{name}, {engine}: {'' if finished else '<'}{rates.values[-1]:,.0f} tokens/s", file=sys.stderr)
            if engine == VLLM:  # killing it would leave its own processes on the GPU
                worker.finish()
        return seconds


def _time(worker: WorkerProcess, job: Job, limit: float | None) -> tuple[float, bool]:
    seconds, lengths = worker.call("generate", prompts=job.prompts, lengths=job.lengths, seconds=limit)
    if lengths not in (None, job.lengths):
        raise BenchmarkError("the outputs do not have the lengths that were asked for")
    return seconds, lengths is not None
