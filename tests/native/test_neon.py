"""The NEON kernels, cross-compiled and run under qemu, beside this machine's own."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS = ("cmake", "aarch64-linux-gnu-g++", "qemu-aarch64")
CROSS = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={TOOLS[1]}"]


def fingerprints(build, settings=(), emulator=()):
    source = Path(__file__).parent / "standalone"
    common = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    subprocess.run(["cmake", "-S", source, "-B", build, *common, *settings], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)
    output = subprocess.run([*emulator, build / "fingerprint"], check=True, capture_output=True, text=True).stdout
    return [line.split() for line in output.splitlines()]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the other tests run NEON itself")
@pytest.mark.skipif(not os.environ.get("CI") and not all(map(shutil.which, TOOLS)), reason=f"needs {', '.join(TOOLS)}")
def test_neon_gives_the_same_bits_as_x86(tmp_path):
    neon = fingerprints(tmp_path / "arm", CROSS, ["qemu-aarch64"])
    assert [line[0] for line in neon] == ["neon"] * 16
    expected = {case: rest for _, case, _, *rest in neon}
    assert len({digest for digest, *_ in expected.values()}) == 8

    assert fingerprints(tmp_path / "arm", CROSS, ["qemu-aarch64", "-cpu", "cortex-a53"]) == neon  # it has no sdot

    host = fingerprints(tmp_path / "host")
    assert len(host) >= 16
    for name, case, _, digest, *logits in neon + host:
        if name.endswith("+dot"):  # a dot product adds in its own order
            assert list(map(float, logits)) == pytest.approx(list(map(float, expected[case][1:])), abs=0.05)
        else:
            assert digest == expected[case][0], (name, case)
