"""The settings tried for each engine. Which is fastest depends on the CPU and the workload, so the race decides."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import checkpoint_folder
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.peers import Peers
from benchmarks.runner import Runner
from benchmarks.worker_process import WorkerProcess

NATIVE = "native"


@dataclass(frozen=True)
class Setup:
    model: str
    threads: int
    peers: Peers
    native_options: dict[str, Any]


def native_worker(setup: Setup) -> WorkerProcess:
    model = str(Path(setup.model).resolve()) if Path(setup.model).is_dir() else setup.model
    options = {"threads": setup.threads, **setup.native_options}
    return WorkerProcess(Path(sys.executable), "native_worker", model=model, options=options)


def _native(setup: Setup) -> dict[str, Runner]:
    return {", ".join(f"{k}={v}" for k, v in setup.native_options.items()) or "defaults": native_worker(setup)}


def _transformers(setup: Setup) -> dict[str, Runner]:
    python = setup.peers.python("transformers")
    setup.peers.require("transformers", setup.model, python)
    folder = str(checkpoint_folder(setup.model))
    return {
        dtype: WorkerProcess(python, "transformers_worker", folder=folder, threads=setup.threads, dtype=dtype)
        for dtype in ("bfloat16", "float32")
    }


def _llama_cpp(setup: Setup) -> dict[str, Runner]:
    program = setup.peers.llama_batched_bench
    files = {weight_type: setup.peers.gguf(setup.model, weight_type) for weight_type in ("f16", "bf16")}
    setup.peers.require("llama.cpp", setup.model, program, *files.values())
    return {
        f"{weight_type}, flash attention {flash}": LlamaCpp(program, gguf, setup.threads, ("--flash-attn", flash))
        for weight_type, gguf in files.items()
        for flash in ("on", "off")
    }


def _openvino(setup: Setup) -> dict[str, Runner]:
    python, gguf = setup.peers.python("openvino"), setup.peers.gguf(setup.model, "f16")
    setup.peers.require("openvino", setup.model, python, gguf)
    # The cache is allocated up front (in GB), so it never grows while timed, and one step can take a whole prompt.
    scheduler = {"cache_size": 1, "max_num_batched_tokens": 512}
    # The weights are never quantised, though on CPUs without 16-bit arithmetic OpenVINO widens them at load.
    # Its default 8-bit cache is lossy, which can only favour it.
    precisions = {
        "u8 KV": {"KV_CACHE_PRECISION": "u8"},
        "f16 KV": {"KV_CACHE_PRECISION": "f16"},
        "f32 KV and arithmetic": {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"},
    }
    return {
        name: WorkerProcess(
            python,
            "openvino_worker",
            gguf=str(gguf),
            scheduler=scheduler,
            properties={"INFERENCE_NUM_THREADS": setup.threads, **precision},
        )
        for name, precision in precisions.items()
    }


ENGINES = {NATIVE: _native, "transformers": _transformers, "llama.cpp": _llama_cpp, "openvino": _openvino}
