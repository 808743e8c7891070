"""What a user installs: built from the source archive, and run from another directory."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from framework import list_backends, load_engine
from framework_native.kernels.choice import instruction_sets

ROOT = Path(__file__).parents[1]


def test_the_compiled_kernels_are_here():
    assert instruction_sets()


@pytest.mark.parametrize("compiler", [True, False], ids=["with a compiler", "without one"])
def test_an_installed_wheel_runs_elsewhere(tmp_path, folder, compiler):
    # The new environment borrows this one's dependencies, but not its editable install, which needs a .pth file.
    venv.create(environment := tmp_path / "environment")
    site = next(environment.glob("lib/python*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    build = [sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT]
    build.append("-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1")  # quicker to compile, and the bits must not depend on it
    no_compiler = {"CXX": shutil.which("false")}
    subprocess.run(build, check=True, cwd=tmp_path, env=os.environ | ({} if compiler else no_compiler))
    wheel = next((tmp_path / "dist").glob("*.whl"))
    install = [environment / "bin/python", "-m", "pip", "install", "--no-deps", "--ignore-installed", wheel]
    subprocess.run(install, check=True)

    listed = subprocess.run(
        [environment / "bin/framework-infer", "backends"], check=True, capture_output=True, text=True
    )
    assert "failed to load" not in listed.stdout and all(name in listed.stdout for name in list_backends())

    command = [environment / "bin/framework-infer", "run", "Hi", "-v", "-m", folder, "--max-tokens=8", "--seed=1"]
    result = subprocess.run(command, check=True, cwd=tmp_path, capture_output=True)
    with load_engine(folder) as engine:
        assert result.stdout.decode() == engine.infer(["Hi"], {"max_tokens": 8, "seed": 1})[0].text + "\n"
        assert f"with {engine.info.kernels if compiler else 'reference'} kernels" in result.stderr.decode()
