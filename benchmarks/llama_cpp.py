"""Times llama.cpp with its own `llama-batched-bench`, one process per measurement.

The tool does the same forward passes as the other engines and reports their end-to-end time, without loading. It
favours llama.cpp slightly: it feeds its own random ids at every step, so it pays for no sampling, scheduling or text.
"""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.peers import LLAMA_CPP_PYTHON_VERSION

_MIN_CONTEXT = 32  # The tool aborts if the context cannot hold its own warm-up.


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    gguf: Path
    threads: int
    flags: tuple[str, ...]

    def version(self) -> str:
        found = re.search(r"version: (.+)", self._run("--version"))
        return f"{found[1] if found else 'unknown'}, from llama-cpp-python {LLAMA_CPP_PYTHON_VERSION}, native build"

    def generate(self, prompts: list[list[int]], output_tokens: int) -> tuple[float, list[int]]:
        requests, prompt_tokens = len(prompts), len(prompts[0])
        steps = output_tokens - 1  # The prompt's pass yields the first token.
        output = self._run(
            *("--model", str(self.gguf), "--threads", str(self.threads), "--output-format", "jsonl"),
            *("--ctx-size", str(requests * max(prompt_tokens + output_tokens, _MIN_CONTEXT))),
            *("-npl", str(requests), "-npp", str(prompt_tokens)),
            # The tool's own warm-up leaves most buffers untouched, so a one-step row runs first and is discarded.
            *("-ntg", f"1,{steps}"),
            *self.flags,
        )
        # With no steps the tool prints its step rate as C's nan, which is not JSON.
        rows = [json.loads(re.sub(r"-?\b(nan|inf)\b", "null", row)) for row in re.findall(r'\{"n_kv_max".*\}', output)]
        if len(rows) != 2 or rows[-1]["pp"] != prompt_tokens:
            raise BenchmarkError(f"{self.program.name} did not run the workload:\n{output[-2000:]}")
        return rows[-1]["t"], [rows[-1]["tg"] + 1] * rows[-1]["pl"]

    def close(self) -> None:
        """Nothing stays running between measurements."""

    def _run(self, *arguments: str) -> str:
        done = subprocess.run([self.program, *arguments], capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise BenchmarkError(f"{self.program.name} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr
