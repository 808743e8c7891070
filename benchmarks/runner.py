"""What the race needs from one engine at one set of settings, and the runners that are worker processes."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias

from benchmarks.errors import BenchmarkError
from benchmarks.worker_process import WorkerProcess
from benchmarks.workers.protocol import Job
from framework.apps.bench.workloads import Run, Workload

Figures: TypeAlias = dict[str, float]  # by unit

OUTPUT_TOKENS = "output tokens"
STOPPED = "stopped"  # among the figures of a run that was cut short, whose true rate is lower


@dataclass(frozen=True)
class Task:
    """One round's work, the same for every engine."""

    workload: Workload
    prompts: list[list[int]]
    stop_ids: list[int]
    lengths: list[int] | None = None  # of each prompt's outputs, where they differ from the workload's
    samples: int = 1  # for each prompt; more need `lengths`
    logprobs: bool = False


class Runner(Protocol):
    def version(self) -> str: ...

    def measure(self, task: Task) -> Figures:
        """Returns once the engine has stopped using the CPU."""

    def close(self) -> None:
        """Frees its memory. It starts again if it is used again."""


def check_lengths(workload: Workload, lengths: list[int]) -> None:
    if problem := workload.wrong_lengths(lengths):
        raise BenchmarkError(problem)


class Pool:
    """Rows that ask for the same engine at the same settings share its process."""

    def __init__(self) -> None:
        self._processes: dict[str, WorkerProcess] = {}

    def worker(self, python: Path, module: str, environment: dict[str, str] | None = None, **settings: Any) -> "Worker":
        key = json.dumps([str(python), module, environment, settings], sort_keys=True)
        if key not in self._processes:
            self._processes[key] = WorkerProcess(python, module, **settings)
            self._processes[key].environment = environment or {}
        return Worker(self._processes[key])


@dataclass(frozen=True)
class Worker:
    """Equal where the process is the same."""

    process: WorkerProcess
    arguments: dict[str, Any] = field(default_factory=dict, compare=False)  # of the worker's `run`
    changes: dict[str, Any] = field(
        default_factory=dict, compare=False
    )  # to the workload, which may take fewer prompts

    def called_with(self, **arguments: Any) -> Self:
        return replace(self, arguments=arguments)

    def changing(self, **changes: Any) -> Self:
        return replace(self, changes=changes)

    def version(self) -> str:
        return str(self.process.call_and_pause("version"))

    def measure(self, task: Task) -> Figures:
        workload = replace(task.workload, **self.changes)
        job = Job(
            prompts=task.prompts[: workload.requests],
            max_tokens=workload.output_tokens,
            temperature=workload.temperature,
            top_p=workload.top_p,
            stop_ids=[] if workload.ignore_eos else task.stop_ids,
            times_first_token=workload.counted == "both",
            lengths=task.lengths,
            samples=task.samples,
            logprobs=task.logprobs,
        )
        result = self.process.call_and_pause("run", job=job, **self.arguments)
        wanted = sorted((task.lengths or []) * task.samples)
        if result.pop("stopped", False):
            return {**workload.figures(Run(result["seconds"], wanted)), STOPPED: 1}
        run = Run(**result)
        if not wanted:
            check_lengths(workload, run.lengths)
        elif sorted(run.lengths) != wanted:
            raise BenchmarkError("the outputs do not have the lengths that were asked for")
        return {**workload.figures(run), OUTPUT_TOKENS: sum(run.lengths)}

    def close(self) -> None:
        self.process.close()
