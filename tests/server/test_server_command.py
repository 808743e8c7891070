"""`framework-infer serve`"""

import os
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from framework.cli import main


def test_it_serves_behind_a_key_and_drains_on_sigterm(folder):
    command = [sys.executable, "-m", "framework.cli", "serve", "--port", "0", "-m", str(folder), "-o", "threads=1"]
    environment = {**os.environ, "FRAMEWORK_INFER_API_KEY": "sesame"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("serving ")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            body = {"model": str(folder), "prompt": [5], "max_tokens": 500, "ignore_eos": True, "stream": True}
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.post("/v1/completions", json=body).status_code == 401
                key = {"authorization": "Bearer sesame"}
                with http.stream("POST", "/v1/completions", json=body, headers=key) as reply:
                    process.send_signal(signal.SIGTERM)
                    events = reply.read().decode().split("\n\n")[:-1]
            assert (len(events), events[-1]) == (501, "data: [DONE]")
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def _complaint(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["framework-infer", "serve", "-m", "no/such/folder", "--port", "0", *arguments])
    assert main() == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--api-key", ""], "api_key"),
        (["--adapter", "nameless"], "NAME=PATH"),
        (["--adapter", "a=x", "--adapter", "a=y"], "two adapters"),
        (["--image-dir", "no/such/folder"], "not a folder"),
        (["--max-queue", "0"], "max_queue"),
        (["--drain-timeout", "nan"], "--drain-timeout"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(monkeypatch, capsys, arguments, cause):
    assert cause in _complaint(monkeypatch, capsys, *arguments)


def test_a_port_in_use_is_found_before_the_model_loads(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in _complaint(monkeypatch, capsys, "--port", str(taken.getsockname()[1]))
