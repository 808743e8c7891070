"""The race's rows on a GPU, and their prompts."""

import random
import time
from dataclasses import dataclass

from benchmarks.rows import LIMIT, Row
from benchmarks.runner import Figures, Task, Worker
from framework.apps.bench.workloads import SECONDS, Workload

RELOAD_TARGET, RELOAD_SECONDS = "the target", 30
_SAMPLES = 16
_SHORTEST_SHARE = 0.1  # of the batch's longest prompt or output

ROWS = {
    row.workload.name: row
    for row in (
        Row(Workload("second load", 1, 1, 1, "seconds"), {RELOAD_TARGET: 1.0}),
        Row(Workload("decode", 1, 32, 256, "output"), {LIMIT: 0.75, "vllm": 1.0}),
        Row(Workload("batch", 256, 1024, 1024, "output"), {"vllm": 1.0, "transformers": 2.0}, slow=True),
        Row(Workload("long", 1, 16_000, 128, "both"), {"vllm": 1.0}),
        Row(Workload("samples", 16, 256, 256, "output", 1.0), {"vllm": 1.0, "transformers": 2.0}, slow=True),
    )
}


class Tasks:
    """Each instance draws the same ones."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._generators: dict[Workload, random.Random] = {}

    def draw(self, workload: Workload) -> Task:
        rng = self._generators.setdefault(workload, random.Random(repr(workload)))
        prompts = workload.random_prompts(self._vocab_size, rng)
        lengths = [workload.output_tokens] * len(prompts)
        if workload.name == "samples":
            return Task(workload, prompts, [], lengths, _SAMPLES, logprobs=True)
        if workload.name == "batch":

            def up_to(most: int) -> int:
                return rng.randint(max(1, int(_SHORTEST_SHARE * most)), most)

            prompts, lengths = [prompt[: up_to(len(prompt))] for prompt in prompts], list(map(up_to, lengths))
        return Task(workload, prompts, [], lengths)


class Fixed:
    """Figures to compare with, which nothing measures."""

    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def version(self) -> str:
        return ""

    def measure(self, task: Task) -> Figures:
        return self._figures

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class Reload:
    """From starting a process to a loaded engine. The race's warm-up is the first load."""

    worker: Worker

    def version(self) -> str:
        return ""

    def measure(self, task: Task) -> Figures:
        self.worker.close()
        start = time.perf_counter()
        self.worker.version()
        return {SECONDS: time.perf_counter() - start}

    def close(self) -> None:
        """The engine stays for the rows that follow."""
