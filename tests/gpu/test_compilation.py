"""Every kernel compiles for real GPUs, which the interpreter cannot show."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # sm_86 and sm_89 run the same code as sm_80, in less memory


def test_every_kernel_compiles_for_sm_80_and_sm_90_and_no_step_compiles_one_again(simulated, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}

    def compile_for(capability):
        command = [
            sys.executable,
            Path(__file__).with_name("compile_kernels.py"),
            str(capability),
            tmp_path / str(capability),
        ]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as threads:
        reports = dict(zip(SHARED_BYTES, threads.map(compile_for, SHARED_BYTES), strict=True))
    for capability, report in reports.items():
        kernels = report["compiled"]
        assert {kernel["name"] for kernel in kernels} == {*report["defined"], "_fwd_kernel_splitK"}
        assert [
            kernel for kernel in kernels if not kernel["cubin"] or kernel.get("shared", 0) > SHARED_BYTES[capability]
        ] == []
        assert {kernel["name"] for kernel in kernels if kernel["tensor cores"]} == {
            "_attend",
            "_matmul",
            "_grouped_matmul",
            "_fwd_kernel_splitK",
        }
        assert report["candidates"] and all(taken <= allowed for taken, allowed in report["candidates"])
        assert report["packed"] and all(taken <= allowed and not spilt for taken, allowed, spilt in report["packed"])
        # For graphs of 1 and 3 rows xformers compiles once.
        assert sum(kernel["name"] == "_fwd_kernel_splitK" for kernel in kernels) == 1
        assert report["late"] and not any(report["late"])
