"""Plugins as pip would leave them: a module, and a dist-info folder that names it."""

import os
import subprocess
import sys

import pytest

GOOD = """
from framework import *

class Echo(BaseInferEngine):
    def __init__(self, model, times=1):
        self.times = times

    def infer(self, infer_requests, request_config=None, metrics=None, *, use_tqdm=None, **kwargs):
        usage = UsageInfo(prompt_tokens=0, completion_tokens=0, total_tokens=0)
        choice = ChatCompletionResponseChoice(message=ChatMessage(content=infer_requests[0] * self.times))
        return [ChatCompletionResponse(model="echo", choices=[choice], usage=usage)]

    async def infer_async(self, infer_request, request_config=None, **kwargs):
        return self.infer([infer_request])[0]

@hookimpl
def register_backends(register):
    register(Backend(name="echo", engine=Echo, summary="Says it back"))
    register(Backend(name="lazy", engine="no_such_module:Engine"))

@hookimpl
def register_commands(app):
    @app.command()
    def wave():
        print("o/")
"""
HOOK = "from framework import Backend, hookimpl\n@hookimpl\ndef "
BROKEN = {
    "crashes": ("raise ImportError('needs a GPU')", "needs a GPU"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "misspelt": (HOOK + "register_backend(register): pass", "unknown hook"),
    "raises": (HOOK + "register_backends(register): 1 / 0", "ZeroDivisionError"),
    "junk": (HOOK + "register_backends(register): register('x')", "takes a Backend"),
    "usurper": (
        HOOK + "register_backends(register): register(Backend(name='native', engine='x'))",
        "'native' is taken",
    ),
    "shadow": (HOOK + "register_commands(app): app.command('run')(lambda: print('mine'))", "'run' is taken"),
    "badflag": (HOOK + "register_commands(app):\n    @app.command()\n    def odd(x: complex | dict): pass", "Error"),
}


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, source in {"good": GOOD, **{name: source for name, (source, _) in BROKEN.items()}}.items():
        (site / f"plugin_{name}.py").write_text(source)
        (record := site / f"{name}-1.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[framework_infer]\n{name} = plugin_{name}\n")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    return lambda *arguments: subprocess.run(
        [sys.executable, "-m", "framework.apps.cli", *arguments], env=environment, capture_output=True, text=True
    )


def test_backends_lists_the_working_and_explains_the_broken(cli):
    result = cli("backends")
    working, broken = result.stdout.split("failed to load:\n")
    assert result.returncode == 0
    assert "Says it back" in working and "repeats to the last bit" in working
    reasons = dict(line.split(maxsplit=1) for line in broken.splitlines())
    assert reasons.keys() == BROKEN.keys()
    assert all(expected in reasons[name] for name, (_, expected) in BROKEN.items())


def test_a_direct_subclass_and_a_new_command_run_beside_broken_plugins(cli):
    assert cli("run", "ab", "--backend", "echo", "-o", "times=2").stdout == "abab\n"
    assert cli("wave").stdout == "o/\n"


@pytest.mark.parametrize(
    ("name", "message"), [("crashes", "needs a GPU"), ("lazy", "no_such_module"), ("nativ", "did you mean 'native'")]
)
def test_asking_for_a_backend_that_cannot_load(cli, name, message):
    result = cli("run", "ab", "--backend", name)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
