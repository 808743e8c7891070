"""Runs a real inference server on loopback for as long as a test needs it."""

import contextlib
import socket
import subprocess
import tempfile
import time

import httpx2


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(*command, seconds=120, env=None):
    """Adds --host and --port to the command, and yields the URL once /health answers."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(arguments, stdout=log, stderr=log, env=env) as process:
        try:
            deadline = time.monotonic() + seconds
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"the server did not start:\n{log.read().decode(errors='replace')[-4000:]}")
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def _is_healthy(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False
