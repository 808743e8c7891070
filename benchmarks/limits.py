"""The rates that this machine's memory and multipliers allow, for a Llama-shaped model with 16-bit weights."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchmarks.errors import BenchmarkError
from benchmarks.runner import Figures, Task
from framework.apps.bench.workloads import Run, Workload

_COMPILE = ("c++", "-O2", "-std=c++17", "-march=native", "-ffp-contract=fast", "-fopenmp")


@dataclass(frozen=True)
class Shape:
    body_weights: int
    head_weights: int
    kv_values: int  # of one token, over all layers
    attention_multiply_adds: int  # for one pair of positions

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = json.loads((folder / "config.json").read_text())
        try:
            width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
            head_dim = config.get("head_dim") or width // heads
            queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
            body = layers * width * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        except KeyError as error:
            raise BenchmarkError(f"limits are known only for Llama's shape, and the config has no {error}") from None
        return cls(body, width * config["vocab_size"], 2 * layers * keys, 2 * layers * queries)

    @property
    def weight_bytes(self) -> int:
        return 2 * (self.body_weights + self.head_weights)

    def fastest_run(self, workload: Workload, bytes_per_second: float, flops: float) -> Run:
        """Each step takes the longer of reading its weights and cache once, and doing its matmuls."""
        assert workload.prompt_tokens is not None

        def step(new: int, cached: int) -> float:
            pairs = new * cached + new * (new + 1) // 2
            multiply_adds = new * self.body_weights + self.head_weights + pairs * self.attention_multiply_adds
            read = self.weight_bytes + 2 * workload.requests * cached * self.kv_values
            return max(read / bytes_per_second, 2 * workload.requests * multiply_adds / flops)

        first = step(workload.prompt_tokens, 0)
        rest = sum(step(1, workload.prompt_tokens + done) for done in range(workload.output_tokens - 1))
        return Run(first + rest, [workload.output_tokens] * workload.requests, first)


@dataclass(unsafe_hash=True)
class Limits:
    """Takes its turn like an engine, so that it is measured under the same conditions."""

    folder: Path
    threads: int

    def __post_init__(self) -> None:
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def version(self) -> str:
        return "benchmarks/limits.cpp"

    def measure(self, task: Task) -> Figures:
        shape = Shape.read(self.folder)
        memory, float32, bfloat16 = map(float, self._run(self._program(), str(shape.weight_bytes)).split())
        figures = task.workload.figures(shape.fastest_run(task.workload, memory, max(float32, bfloat16)))
        return figures | {"GB/s": memory / 1e9, "float32 GFLOP/s": float32 / 1e9, "bfloat16 GFLOP/s": bfloat16 / 1e9}

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()
            self._scratch = None

    def _program(self) -> str:
        if not self._scratch:
            self._scratch = tempfile.TemporaryDirectory()
            self._run(*_COMPILE, str(Path(__file__).with_suffix(".cpp")), "-o", f"{self._scratch.name}/limits")
        return f"{self._scratch.name}/limits"

    def _run(self, *command: str) -> str:
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads), "OMP_PROC_BIND": "spread"}
        try:
            return subprocess.check_output(command, text=True, env=environment)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(str(error)) from error
