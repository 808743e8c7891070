"""Compiles every kernel that the engine launches, with the launch's own arguments, for a GPU that is not there.

Usage: compile_kernels.py CAPABILITY FOLDER. Prints JSON. It needs a process without Triton's interpreter.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import simulated_gpu
import tiny
import torch
import triton
from compile_variants import launch_variants
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.quantised_forms import random_weight
from framework.sampling import SamplingRules
from framework_native.blueprint import Blueprint
from framework_native.describing import SelfAttention
from framework_native.kernels import cuda as cuda_kernels
from framework_native.kernels.cuda import choice, loading, restoring, tuning
from framework_native.kernels.cuda.matmul_choice import MatmulShape
from framework_native.kernels.cuda.packed import Format, Packed
from framework_native.kernels.operations import Rope
from framework_native.models.adapter import Adapter
from framework_native.models.entry import LowRank
from framework_native.models.sources import open_model
from framework_native.options import NativeOptions
from framework_native.scheduling.cache_layout import Paged
from framework_native.scheduling.plan import Chunk, StepPlan

CAPABILITY, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
QWEN = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
QWEN |= {"head_dim": 128, "num_hidden_layers": 1, "vocab_size": 8208}
GPT2 = {"n_embd": 320, "n_head": 4, "n_layer": 1, "vocab_size": 8209}  # heads of 80, and nothing aligned
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
CONVOLVED = {"num_hidden_layers": 2, "layer_types": ["full_attention", "conv"], "block_auto_adjust_ff_dim": False}
DELTA = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"], "head_dim": 256}
DELTA |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {
    "hybrid_override_pattern": "M*",
    "num_hidden_layers": 2,
    "mamba_num_heads": 8,
    "mamba_head_dim": 80,
    "n_groups": 2,
}
ODDITIES = {"window": 100, "softcap": 30.0, "rope": Rope((0.5,) * 48)}  # part of each head turns
CASES = [
    ("lfm2", QWEN | CONVOLVED, {"dtype": "bfloat16"}, {}),
    ("qwen3_moe", QWEN | EXPERTS, {"dtype": "float16", "batch_invariant": True}, ODDITIES),
    ("qwen3_5_text", QWEN | DELTA, {"dtype": "bfloat16", "batch_invariant": True}, {}),
    ("nemotron_h", QWEN | MAMBA, {"dtype": "bfloat16"}, {}),
    ("gpt2", GPT2, {"dtype": "float32"}, {}),
]
EPILOGUES = [{"gated": True, "activation": "silu"}, {}, {"in_float32": True}]
# The plain tile first. Widths of 2,880 are gpt-oss's, and fill no whole number of tiles.
PACKED = [("q6_k", (256, 512)), ("q5_k", (256, 512)), ("fp8 blocks", (256, 512)), ("mxfp4", (4, 256, 2880))]
PACKED += [("nf4", (256, 512)), ("gptq", (4, 256, 512)), ("q4_k", (256, 512))]
compiled, latest = {}, []


class NoDriver:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(function, *arguments, grid, warmup, run=triton.JITFunction.run, **keywords):
    kernel = run(function, *arguments, grid=grid, warmup=True, **keywords)
    compiled[kernel.hash] = {
        "name": function.__name__,
        "cubin": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
        "tensor cores": "mma" in kernel.asm["ptx"],
    }
    latest[:] = [kernel]


def step(runner, singles, spans, rules):
    def chunk(first, length):
        tables = [[0] * (3 if isinstance(group.spec, Paged) else length + 1) for group in runner._layout.groups]
        return Chunk(first, [1] * length, tables, adapter="adapter" if length == 1 else None)

    chunks = [chunk(70 + index, 1) for index in range(singles)] + [chunk(3, length) for length in spans]
    rows = list(range(len(chunks)))
    runner.start(StepPlan(chunks, rows, []), [rules.draw(row, 0, [1] * singles) for row in rows])


def run_case(family, settings, given, changes):
    """Returns how many more kernels were compiled for steps of new shapes."""
    folder = FOLDER / family
    if not folder.exists():
        tiny.save(folder, tiny.random_model(family, **settings).bfloat16())
    options = NativeOptions(max_num_seqs=3, num_blocks=8, **given)
    source = open_model(folder, options)
    model, weights = source.architecture.replace_blocks(SelfAttention, **changes), source.weights
    blueprint = Blueprint(name=family, architecture=model, weights=weights, options=options, context=512, gpu=0)
    runner, _ = loading.load_on_gpu(blueprint, 0, 0)
    module, linear = next(iter(model.adaptable_modules().items()))
    outputs, inputs = linear.shape
    runner.load_adapter(Adapter("adapter", {module: LowRank(torch.ones(4, inputs), torch.ones(outputs, 4))}))
    for length in (5, 100):
        step(runner, 1, [length], SamplingRules(logprobs_mode="raw"))
    before = len(compiled)
    step(runner, 2, [], SamplingRules(logprobs_mode="raw", top_logprobs=7, presence_penalty=1, bias=[(1, 1.0)]))
    step(runner, 0, [16, 2, 33], SamplingRules(top_k=1))
    step(runner, 2, [130], SamplingRules())
    return len(compiled) - before


def compile_candidates():
    """Returns each one's shared memory, and the most that tuning takes it to need. They take the epilogues in turn."""
    sizes = []
    for number, tile in enumerate(tuning.TILES):
        for weight in ((256, 512), (4, 256, 512)):
            shape = MatmulShape(weight, **EPILOGUES[(number + len(weight)) % (5 - len(weight))])
            tuning.launch(tile, shape, tuning.revealing_operands(shape, torch.bfloat16, torch.device("cpu")))
            sizes.append((compiled[latest.pop().hash].pop("shared"), tile.shared_bytes))
    return sizes


def compile_packed():
    """Returns the same, and the bytes of registers that each spills. The tiles take the formats in turn."""
    sizes, cpu = [], torch.device("cpu")
    for number, (form, weight) in enumerate(PACKED):
        sample = random_weight(form, 1, weight[-1])
        shape = MatmulShape(weight, format=Format.of(sample), **EPILOGUES[number % (5 - len(weight))])
        tile = (shape.plain_tile, *tuning.PACKED_TILES)[number]
        tuning.launch(tile, shape, tuning.revealing_operands(shape, torch.bfloat16, cpu))
        (cubin := FOLDER / "kernel.cubin").write_bytes((kernel := latest.pop()).asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        sizes.append((compiled[kernel.hash].pop("shared"), tile.shared_bytes, int(re.search(r"STACK:(\d+)", usage)[1])))
    restoring.look_up(Packed.of(sample, torch.bfloat16, cpu), torch.zeros(1, dtype=torch.int32))
    return sizes


def defined_kernels():
    """Those that are launched; the rest are called by them."""
    modules = [f"{cuda_kernels.__name__}.{each.name}" for each in pkgutil.iter_modules(cuda_kernels.__path__)]
    values = [value for module in modules for value in vars(importlib.import_module(module)).values()]
    functions = [value for value in values if isinstance(value, triton.JITFunction)]
    return [
        f.__name__
        for f in functions
        if not any(re.search(rf"\b{f.__name__}\(", g.src) for g in functions if g is not f)
    ]


triton.runtime.driver.set_active(NoDriver())
triton.JITFunction.run = compile_only
choice._trial_failure = lambda *arguments: None  # nothing is computed, so there is nothing to compare
with simulated_gpu.installed(interpret=False) as cuda:
    cuda.capability = divmod(CAPABILITY, 10)
    late = [run_case(*case) for case in CASES]
    launch_variants()
    candidates, packed = compile_candidates(), compile_packed()
report = {"compiled": list(compiled.values()), "defined": defined_kernels(), "late": late, "candidates": candidates}
print(json.dumps(report | {"packed": packed}))
