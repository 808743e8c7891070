"""Runs a Python engine in a subprocess that starts on first use and stays loaded between rounds."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import IO, Any

from benchmarks.errors import BenchmarkError

_REPOSITORY = Path(__file__).resolve().parent.parent
_LOG_TAIL_BYTES = 3000


class WorkerProcess:
    def __init__(self, python: Path, module: str, **settings: Any) -> None:
        self._command = [str(python), "-m", f"benchmarks.workers.{module}", json.dumps(settings)]
        self.environment: dict[str, str] = {}  # added to this process's
        self._resources = contextlib.ExitStack()
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def call(self, method: str, **arguments: Any) -> Any:
        process, log = self._running = self._running or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):  # The missing reply reports a dead worker, with its log.
            process.stdin.write(json.dumps({"method": method, "arguments": arguments}).encode() + b"\n")
            process.stdin.flush()
        if reply := process.stdout.readline():
            return json.loads(reply)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=10)  # The pipe closes before the traceback is written.
        log.seek(max(0, os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES))
        raise BenchmarkError(f"the worker ended with status {process.poll()}:\n{log.read().decode(errors='replace')}")

    def call_and_pause(self, method: str, **arguments: Any) -> Any:
        """Idle thread pools spin and idle servers poll, which would take cores from the next engine's turn."""
        if self._running:
            _signal_group(self._running[0], signal.SIGCONT)
        result = self.call(method, **arguments)
        assert self._running
        _signal_group(self._running[0], signal.SIGSTOP)
        return result

    def close(self) -> None:
        self._running = None
        with contextlib.suppress(BrokenPipeError):
            self._resources.close()

    def _start(self) -> tuple["subprocess.Popen[bytes]", IO[bytes]]:
        log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = self._resources.enter_context(
            subprocess.Popen(
                self._command,
                cwd=_REPOSITORY,
                env=os.environ | self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                process_group=0,  # so that a signal reaches the engine's own children too
            )
        )
        self._resources.callback(_signal_group, process, signal.SIGKILL)
        return process, log


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
