"""Loads a model onto a GPU, and gives the KV pool the memory that a trial of the largest step leaves."""

import gc

import torch

from framework import InvalidRequestError, LoadError
from framework.sampling import SamplingRules
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.cuda.batch import Buckets
from framework_native.kernels.cuda.choice import choose_attention
from framework_native.kernels.cuda.gpu import Gpu, is_out_of_memory
from framework_native.kernels.cuda.matmul_choice import Matmuls
from framework_native.kernels.cuda.operations import Toolkit
from framework_native.kernels.cuda.runner import CudaRunner
from framework_native.kernels.cuda.sampler import DRAWS_AT_ONCE
from framework_native.kernels.cuda.tuning import tune
from framework_native.kernels.cuda.weights import CudaKernels
from framework_native.kernels.runner import StepError
from framework_native.models.decoder import Decoder
from framework_native.models.shard import Shard
from framework_native.parallel import collectives
from framework_native.scheduling.plan import Chunk, Plan

_DEFAULT_SHARE_OF_FREE = 0.9
_RESERVE_BYTES = 384 << 20  # for what the trial does not run: graphs, split-K's partial sums, kernels compiled later
_MOST_SLOTS = 2**31 - 1
_MOST_PROGRAMS = 65_535  # along a grid's second and third axes
_ADVICE = "free some, lower num_blocks or max_num_batched_tokens, or set tensor_parallel_size or device=cpu"


def load_on_gpu(blueprint: Blueprint, rank: int, index: int) -> tuple[CudaRunner, Loaded]:
    gc.collect()  # an engine that was dropped without `close` may still hold the memory
    gpu = Gpu(index)
    with gpu.active():
        try:
            return _load(blueprint, rank, gpu)
        except _TooLittleMemoryError as error:
            reason = str(error)
        except StepError:
            reason = _ADVICE
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            reason = _ADVICE
        # Outside the handlers, whose tracebacks hold the weights: a notebook would keep them, and the retry would fail.
        gc.collect()
        gpu.release_cached_memory()
    raise LoadError(f"not enough memory on cuda:{index} for {blueprint.name}: {reason}")


class _TooLittleMemoryError(Exception):
    pass


def _load(blueprint: Blueprint, rank: int, gpu: Gpu) -> tuple[CudaRunner, Loaded]:
    options, dtype = blueprint.options, _dtype(blueprint)
    ranks = options.tensor_parallel_size
    shard = Shard(rank, ranks, splits_sums=ranks > 1 and not options.batch_invariant)
    shape, weight_bytes = blueprint.cache_shape(shard), blueprint.weights.size(lambda _: dtype.itemsize)
    sequences = min(options.max_num_seqs, blueprint.max_tokens)
    if sequences * shape.kv_heads > _MOST_PROGRAMS:
        raise InvalidRequestError(f"on a GPU, this model's max_num_seqs is at most {_MOST_PROGRAMS // shape.kv_heads}")

    gpu.release_cached_memory()
    free, total = gpu.memory()
    budget = _budget(options.gpu_memory_utilization, free, total)
    _require(weight_bytes // ranks, budget, "the weights")
    kernels = CudaKernels(gpu.device, dtype)
    model = Decoder(blueprint.architecture, blueprint.weights, kernels, shard, blueprint.only_dtype(dtype))
    toolkit, warnings = _toolkit(blueprint, gpu, shard, dtype)

    def runner_with(blocks: int) -> CudaRunner:
        buckets = Buckets.up_to(sequences, min(blueprint.context, blocks * shape.block_size), shape.block_size)
        return CudaRunner(gpu, model, toolkit, shape, blocks, buckets, ranks)

    tune(gpu, toolkit.matmuls, lambda: _run_one_token(runner_with(1)), blueprint.max_tokens)
    gpu.release_cached_memory()

    block_bytes, blocks = shape.block_bytes(dtype), options.num_blocks
    most_blocks = _MOST_SLOTS // shape.block_size
    if blocks is None:
        _run_largest_step(runner_with(1), blueprint, sequences)
        used = free - gpu.memory()[0] + _RESERVE_BYTES  # torch keeps the trial's peak cached, so this counts it
        _require(used + block_bytes, budget, "the weights and one step")
        all_contexts = sequences * -(-blueprint.context // shape.block_size)
        blocks = min((budget - used) // block_bytes, all_contexts, most_blocks)
        blocks = collectives.all_reduce_min(blocks, gpu.device) if ranks > 1 else blocks
        gpu.release_cached_memory()
    elif blocks > most_blocks:
        raise InvalidRequestError(f"on a GPU, num_blocks is at most {most_blocks} at this block_size")
    else:
        _require(weight_bytes // ranks + blocks * block_bytes, budget, f"the weights and {blocks} KV blocks")

    runner = runner_with(blocks)
    graphs = 0 if options.enforce_eager else runner.capture_graphs()
    gpu.wait()
    return runner, Loaded(
        dtype=dtype,
        kernels=toolkit.attention.name,
        threads=None,
        batch_invariant=options.batch_invariant,
        blocks=blocks,
        block_bytes=block_bytes,
        weight_bytes=weight_bytes,
        details={"gpu": gpu.name, **toolkit.matmuls.details(), "cuda_graphs": graphs},
        warnings=warnings,
    )


def _dtype(blueprint: Blueprint) -> torch.dtype:
    """`auto` keeps the weights exact."""
    if blueprint.options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, blueprint.options.dtype)
        return dtype
    stored = blueprint.weights.matrix_dtypes
    return next(iter(stored)) if len(stored) == 1 else torch.float32


def _toolkit(blueprint: Blueprint, gpu: Gpu, shard: Shard, dtype: torch.dtype) -> tuple[Toolkit, list[str]]:
    invariant, query_heads = blueprint.options.batch_invariant, len(shard.query_heads(blueprint.architecture))
    attention, warnings = choose_attention(blueprint, gpu, blueprint.cache_shape(shard), query_heads, dtype)
    # In float32, a global switch of torch's would let cuBLAS round the inputs to TF32.
    return Toolkit(dtype, attention, Matmuls(may_use_cublas=not invariant and dtype != torch.float32)), warnings


def _budget(share: float | None, free: int, total: int) -> int:
    if share is None:
        return int(_DEFAULT_SHARE_OF_FREE * free)
    if share * total > free:
        raise _TooLittleMemoryError(
            f"gpu_memory_utilization={share} asks for {share * total / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free; "
            "lower it, or leave it unset"
        )
    return int(share * total)


def _require(needed: int, budget: int, what: str) -> None:
    if needed > budget:
        amounts = f"{what} need {needed / 1e9:.1f} GB, and the engine may use {budget / 1e9:.1f} GB"
        raise _TooLittleMemoryError(f"{amounts}; raise gpu_memory_utilization, {_ADVICE}")


def _run_one_token(runner: CudaRunner) -> None:
    runner.start(Plan([Chunk(0, [0], [0])], [0]), [SamplingRules(temperature=0).draw(0, 0, [])])()


def _run_largest_step(runner: CudaRunner, blueprint: Blueprint, sequences: int) -> None:
    """The most rows and the most draws, all on one block. Longer texts take no more: attention's buffers are fixed."""
    rows = min(blueprint.max_tokens, sequences * blueprint.context)
    lengths = [rows // sequences + (index < rows % sequences) for index in range(sequences)]
    plan = Plan([Chunk(0, [0] * length, [0] * -(-length // blueprint.block_size)) for length in lengths])
    plan.logit_rows.extend(range(sequences))
    rules = SamplingRules(logprobs_mode="raw", repetition_penalty=2)
    count = max(sequences, DRAWS_AT_ONCE)
    runner.start(plan, [rules.draw(index * sequences // count, index, [0]) for index in range(count)])()
