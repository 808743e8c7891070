"""The settings tried for each engine. Which is fastest depends on the CPU and the workload, so a trial decides."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.llama_cpp import LlamaCpp
from benchmarks.peers import Peers
from benchmarks.runner import Pool, Runner, Worker
from framework.apps.bench.texts import Texts
from framework.apps.bench.workloads import WORKLOADS, Workload

Variants: TypeAlias = Mapping[str, Runner]

VLLM_ENVIRONMENT = {
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",  # its clock runs on while it is suspended
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
_SLOT_TOKENS = {"chat": 768, "eval": 1280, "edit": 1024}  # hold the longest prompt and its output


@dataclass(frozen=True)
class Setup:
    model: str
    threads: int
    peers: Peers
    native_options: dict[str, Any]
    texts: Texts
    pool: Pool = field(default_factory=Pool)

    @property
    def folder(self) -> Path:
        return self.peers.checkpoint(self.model)


def native(setup: Setup, gguf: str | None = None, **options: Any) -> Worker:
    """With a type of `gguf`, it runs llama.cpp's file."""
    model = setup.peers.gguf(setup.model, gguf) if gguf else setup.folder
    setup.peers.require("llama.cpp", setup.model, model)
    options = {"threads": setup.threads, **setup.native_options, **options}
    return setup.pool.worker(Path(sys.executable), "native_worker", model=str(model), options=options)


def _transformers(setup: Setup, workload: Workload) -> Variants:
    python = setup.peers.python("transformers")
    setup.peers.require("transformers", setup.model, python)
    variants = {}
    for dtype in ("bfloat16", "float32"):
        worker = variants[dtype] = setup.pool.worker(
            python, "transformers_worker", folder=str(setup.folder), threads=setup.threads, dtype=dtype
        )
        if workload.requests > 1:
            variants[f"{dtype}, continuous batching"] = worker.called_with(continuous=True)
        if workload.name == "edit":
            variants[f"{dtype}, prompt lookup"] = worker.called_with(prompt_lookup_num_tokens=16)
    return variants


def llama_bench(setup: Setup, weight_types: tuple[str, ...] = ("f16", "bf16"), avx2: bool = False) -> Variants:
    program, libraries = setup.peers.llama_batched_bench, setup.peers.llama_cpp_avx2_build / "bin"
    files = {weight_type: setup.peers.gguf(setup.model, weight_type) for weight_type in weight_types}
    needed = [libraries / "libggml-cpu.so"] if avx2 else []
    setup.peers.require("llama.cpp", setup.model, program, *files.values(), *needed)
    return {
        f"{weight_type}, flash attention {flash}": LlamaCpp(
            program, gguf, setup.threads, ("--flash-attn", flash), libraries if avx2 else None
        )
        for weight_type, gguf in files.items()
        for flash in ("on", "off")
    }


def _llama_cpp(setup: Setup, workload: Workload) -> Variants:
    if workload.prompt_tokens is not None:
        return llama_bench(setup)
    files = {weight_type: setup.peers.gguf(setup.model, weight_type) for weight_type in ("f16", "bf16")}
    setup.peers.require("llama.cpp", setup.model, setup.peers.llama_server, *files.values())
    # Each slot computes a shared prefix for itself, once, so more slots are not always better.
    layouts = {
        "chat": {"16 slots": (16, ""), "16 slots in one cache": (16, "--kv-unified")},
        "eval": {"8 slots": (8, "")},
        "edit": {
            f"lookup of {length}-grams": (1, f"--spec-type ngram-simple --spec-ngram-simple-size-n {length} {draft}")
            for length, draft in ((3, "--spec-ngram-simple-size-m 16"), (6, "--spec-ngram-simple-size-m 48"))
        },
    }[workload.name]
    return {
        f"{weight_type}, flash attention {flash}, {layout}": setup.pool.worker(
            Path(sys.executable),
            "llama_server_worker",
            command=[
                *(str(setup.peers.llama_server), "--model", str(gguf), "--threads", str(setup.threads)),
                *("--parallel", str(slots), "--ctx-size", str(slots * _SLOT_TOKENS[workload.name])),
                *("--flash-attn", flash, "--cache-ram", "0", "--fit", "off", "--offline", *flags.split()),
            ],
            caches_prompts=workload.name == "eval",
        )
        for weight_type, gguf in files.items()
        for flash in ("on", "off")
        for layout, (slots, flags) in layouts.items()
    }


def _openvino(setup: Setup, workload: Workload) -> Variants:
    python, gguf = setup.peers.python("openvino"), setup.peers.gguf(setup.model, "f16")
    setup.peers.require("openvino", setup.model, python, gguf)
    # The cache is allocated up front (in GB), so it never grows while timed. It cannot be flushed, so it keeps
    # prefixes only for eval, whose prefix is new in each round.
    scheduler = {"cache_size": 2, "max_num_batched_tokens": 512, "enable_prefix_caching": workload.name == "eval"}
    # The weights are never quantised, though on CPUs without 16-bit arithmetic OpenVINO widens them at load.
    # Its default 8-bit cache is lossy, which can only favour it.
    settings: dict[str, dict[str, Any]] = {
        "u8 KV": {"KV_CACHE_PRECISION": "u8"},
        "f16 KV": {"KV_CACHE_PRECISION": "f16"},
        "bf16 KV": {"KV_CACHE_PRECISION": "bf16"},
        "f32 KV and arithmetic": {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"},
    }
    if workload.name == "edit":
        settings |= {
            f"{name}, prompt lookup": settings[name] | {"prompt_lookup": True} for name in ("u8 KV", "bf16 KV")
        }
    return {
        name: setup.pool.worker(
            python,
            "openvino_worker",
            gguf=str(gguf),
            scheduler=scheduler,
            properties={"INFERENCE_NUM_THREADS": setup.threads, **properties},
            generation={"num_assistant_tokens": 16, "max_ngram_size": 3} if "prompt_lookup" in properties else {},
        )
        for name, properties in settings.items()
    }


def _vllm(setup: Setup, workload: Workload) -> Variants:
    python = setup.peers.python("vllm")
    setup.peers.require("vllm", setup.model, python)
    cores = sorted(os.sched_getaffinity(0))[: setup.threads]
    environment = {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        **VLLM_ENVIRONMENT,
    }
    long = WORKLOADS["long"]
    context = (long.prompt_tokens or 0) + 2 * long.output_tokens
    settings: dict[str, dict[str, Any]] = {"compiled": {}}
    if workload.name == "edit":
        lookup = {"method": "ngram", "num_speculative_tokens": 16, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
        settings["eager, prompt lookup"] = {"enforce_eager": True, "speculative_config": lookup}
    return {
        f"{dtype}, {name}": setup.pool.worker(
            python,
            "vllm_worker",
            environment,
            folder=str(setup.folder),
            arguments={"dtype": dtype, "max_model_len": context, **extra},
        )
        for dtype in ("bfloat16", "float32")
        for name, extra in settings.items()
    }


PEERS: dict[str, Callable[[Setup, Workload], Variants]] = {
    "transformers": _transformers,
    "llama.cpp": _llama_cpp,
    "openvino": _openvino,
    "vllm": _vllm,
}
