"""The rows that are not one engine's plain rate: the time to start, perplexity, and a busy neighbour."""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from benchmarks.errors import BenchmarkError
from benchmarks.runner import Figures, Task, Worker
from framework.apps.bench.workloads import SECONDS

PERPLEXITY = "perplexity"


@dataclass(frozen=True)
class Command:
    """From starting a program to the first byte that it prints."""

    description: str
    arguments: tuple[str, ...]

    def version(self) -> str:
        return self.description

    def measure(self, task: Task) -> Figures:
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            with subprocess.Popen(self.arguments, stdout=subprocess.PIPE, stderr=log) as process:
                assert process.stdout
                first = process.stdout.read(1)
                seconds = time.perf_counter() - start
                process.communicate()
            if process.returncode or not first:
                log.seek(0)
                said = log.read()[-2000:].decode(errors="replace")
                raise BenchmarkError(f"it ended with status {process.returncode}:\n{said}")
        return {SECONDS: seconds}

    def close(self) -> None:
        """Nothing stays running between measurements."""


@dataclass(frozen=True)
class Crowded:
    """Beside a process that keeps one core busy."""

    native: Worker

    def version(self) -> str:
        return self.native.version()

    def measure(self, task: Task) -> Figures:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return self.native.measure(task)
            finally:
                neighbour.kill()

    def close(self) -> None:
        self.native.close()


@dataclass(frozen=True)
class Perplexity:
    native: Worker
    texts: tuple[str, ...]

    def version(self) -> str:
        return self.native.version()

    def measure(self, task: Task) -> Figures:
        return {PERPLEXITY: self.native.process.call_and_pause("perplexity", texts=self.texts)}

    def close(self) -> None:
        self.native.close()
