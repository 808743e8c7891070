"""Times llama.cpp on random ids with its own `llama-batched-bench`, one process per measurement.

The tool does the same forward passes as the other engines and reports their end-to-end time, without loading. It
favours llama.cpp slightly: it feeds its own random ids at every step, so it pays for no sampling, scheduling or text.
"""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.peers import LLAMA_CPP_PYTHON_VERSION
from benchmarks.runner import Figures, Task, check_lengths
from framework.apps.bench.workloads import Run

_MIN_CONTEXT = 32  # The tool aborts if the context cannot hold its own warm-up.
_MICRO_BATCH = 512


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    gguf: Path
    threads: int
    flags: tuple[str, ...]
    avx2_libraries: Path | None = None
    is_own_build: bool = True

    def version(self) -> str:
        found = re.search(r"version: (.+)", self._run("--version"))
        if not self.is_own_build:
            return f"{found[1] if found else 'unknown'}, prebuilt"
        build = "AVX2" if self.avx2_libraries else "native"
        return f"{found[1] if found else 'unknown'}, from llama-cpp-python {LLAMA_CPP_PYTHON_VERSION}, {build} build"

    def measure(self, task: Task) -> Figures:
        workload, prompt_tokens = task.workload, len(task.prompts[0])
        steps = workload.output_tokens - 1  # The prompt's pass yields the first token.
        # The tool's own warm-up leaves most buffers untouched, so a shorter row runs first and is discarded.
        if prompt_tokens > _MICRO_BATCH:
            sizes = ("-npp", f"{_MICRO_BATCH},{prompt_tokens}", "-ntg", str(steps))
        else:
            sizes = ("-npp", str(prompt_tokens), "-ntg", f"1,{steps}")
        output = self._run(
            *("--model", str(self.gguf), "--threads", str(self.threads), "--output-format", "jsonl", "--fit", "off"),
            *("--ctx-size", str(workload.requests * max(prompt_tokens + workload.output_tokens, _MIN_CONTEXT))),
            *("-npl", str(workload.requests), *sizes, *self.flags),
        )
        # With no steps the tool prints its step rate as C's nan, which is not JSON.
        rows = [json.loads(re.sub(r"-?\b(nan|inf)\b", "null", row)) for row in re.findall(r'\{"n_kv_max".*\}', output)]
        if len(rows) != 2 or rows[-1]["pp"] != prompt_tokens:
            raise BenchmarkError(f"{self.program.name} did not run the workload:\n{output[-2000:]}")
        run = Run(rows[-1]["t"], [rows[-1]["tg"] + 1] * rows[-1]["pl"], rows[-1]["t_pp"])
        check_lengths(workload, run.lengths)
        return workload.figures(run)

    def close(self) -> None:
        """Nothing stays running between measurements."""

    def _run(self, *arguments: str) -> str:
        environment = os.environ | ({"LD_LIBRARY_PATH": str(self.avx2_libraries)} if self.avx2_libraries else {})
        done = subprocess.run(
            [self.program, *arguments], capture_output=True, text=True, errors="replace", check=False, env=environment
        )
        if done.returncode:
            raise BenchmarkError(f"{self.program.name} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr
