"""`framework-infer serve`"""

import json
import os
import signal
import socket
import subprocess
import sys

import httpx2
import pytest
import tiny
from checks import one

from framework import InferRequest
from framework.apps.cli import main


def test_it_serves_an_adapter_behind_a_key_and_drains_on_sigterm(folder, model, native, tmp_path):
    tiny.random_adapter(tmp_path, model, 0)
    native.load_adapter("tuned", tmp_path)
    asked = {"max_tokens": 500, "ignore_eos": True, "seed": 1}
    tuned, base = (one(native, InferRequest(prompt="a", adapter=name), **asked).text for name in ("tuned", None))
    command = [sys.executable, "-m", "framework.apps.cli", "serve", "--port", "0", "-m", str(folder), "-o", "threads=1"]
    environment = {**os.environ, "FRAMEWORK_INFER_API_KEY": "sesame"}
    with subprocess.Popen(
        [*command, f"--adapter=tuned={tmp_path}"], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("serving ")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            body = {"model": "tuned", "prompt": "a", "stream": True, **asked}
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.post("/v1/completions", json=body).status_code == 401
                key = {"authorization": "Bearer sesame"}
                with http.stream("POST", "/v1/completions", json=body, headers=key) as reply:
                    process.send_signal(signal.SIGTERM)
                    events = reply.read().decode().split("\n\n")[:-1]
            assert events.pop() == "data: [DONE]"
            assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == tuned != base
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def _complaint(monkeypatch, capsys, *arguments):
    monkeypatch.delenv("FRAMEWORK_INFER_API_KEY", raising=False)
    monkeypatch.setattr(sys, "argv", ["framework-infer", "serve", "-m", "no/such/folder", "--port", "0", *arguments])
    assert main() == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--api-key", ""], "api_key"),
        (["--host", "0.0.0.0"], "--no-api-key"),  # refused before it is bound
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
