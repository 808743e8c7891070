"""Loads a model onto a GPU, and gives the KV pool the memory that a trial of the largest step leaves."""

import gc

import torch

from framework import InvalidRequestError, LoadError
from framework.sampling import SamplingRules
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.cuda.batch import Buckets
from framework_native.kernels.cuda.cache import slot_bytes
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
from framework_native.scheduling.cache_layout import NO_BLOCK, CacheLayout, Paged
from framework_native.scheduling.plan import Chunk, StepPlan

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
    # A quantised matrix's groups need not end where a rank's inputs would.
    shard = Shard(rank, ranks, splits_sums=ranks > 1 and not (options.batch_invariant or blueprint.weights.quantised))
    cache, weight_bytes = blueprint.cache_layout(shard, dtype), blueprint.weights.size(lambda _: dtype.itemsize)
    sequences = min(options.max_num_seqs, blueprint.max_tokens)
    paged = [group.spec for group in cache.groups if isinstance(group.spec, Paged)]
    if sequences > (most := _MOST_PROGRAMS // max((spec.kv_heads for spec in paged), default=1)):
        raise InvalidRequestError(f"on a GPU, this model's max_num_seqs is at most {most}")

    gpu.release_cached_memory()
    free, total = gpu.memory()
    budget = _budget(options.gpu_memory_utilization, free + blueprint.draft_bytes, total) - blueprint.draft_bytes
    _require(weight_bytes // ranks, budget, "the weights")
    kernels = CudaKernels(gpu.device, dtype)
    model = Decoder(blueprint.architecture, blueprint.weights, kernels, shard, cache, blueprint.only_dtype(dtype))
    toolkit, warnings = _toolkit(blueprint, gpu, shard, dtype)

    def runner_with(blocks: int) -> CudaRunner:
        buckets = Buckets.up_to(sequences, min(blueprint.context, blocks * cache.block_size), cache.block_size)
        return CudaRunner(gpu, model, toolkit, cache.with_blocks(blocks), buckets, ranks)

    tune(gpu, toolkit.matmuls, lambda: _run_one_token(runner_with(1), cache), blueprint.max_tokens)
    gpu.release_cached_memory()

    blocks = options.num_blocks
    most_blocks = cache.blocks_within(
        _MOST_SLOTS * min([cache.unit_bytes, *(slot_bytes(spec, dtype) for spec in paged)])
    )
    if blocks is None:
        _run_largest_step(runner_with(1), cache, blueprint, sequences)
        used = free - gpu.memory()[0] + _RESERVE_BYTES  # torch keeps the trial's peak cached, so this counts it
        _require(used + cache.with_blocks(1).total_bytes, budget, "the weights and one step")
        blocks = min(cache.blocks_within(budget - used), cache.blocks_for(sequences, blueprint.context), most_blocks)
        blocks = collectives.all_reduce_min(blocks, gpu.device) if ranks > 1 else blocks
        gpu.release_cached_memory()
    elif blocks > most_blocks:
        raise InvalidRequestError(f"on a GPU, num_blocks is at most {most_blocks} at this block_size")
    else:
        needed = weight_bytes // ranks + cache.with_blocks(blocks).total_bytes
        _require(needed, budget, f"the weights and {blocks} KV blocks")

    runner = runner_with(blocks)
    graphs = 0 if options.enforce_eager else runner.capture_graphs()
    gpu.wait()
    return runner, Loaded(
        dtype=dtype,
        kernels=toolkit.attention.name,
        threads=None,
        batch_invariant=options.batch_invariant,
        cache=cache.with_blocks(blocks),
        unit_bytes=cache.unit_bytes,
        weight_bytes=weight_bytes,
        details={"gpu": gpu.name, **toolkit.matmuls.details(), "cuda_graphs": graphs},
        warnings=warnings,
    )


def _dtype(blueprint: Blueprint) -> torch.dtype:
    """`auto` keeps float weights exact. Quantised ones it restores to 16 bits, as tensor cores want."""
    if blueprint.options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, blueprint.options.dtype)
        return dtype
    if blueprint.weights.quantised:
        return torch.float16 if blueprint.weights.unquantised_dtypes == {torch.float16} else torch.bfloat16
    stored = blueprint.weights.matrix_dtypes
    return next(iter(stored)) if len(stored) == 1 else torch.float32


def _toolkit(blueprint: Blueprint, gpu: Gpu, shard: Shard, dtype: torch.dtype) -> tuple[Toolkit, list[str]]:
    invariant = blueprint.options.batch_invariant
    attention, warnings = choose_attention(blueprint, gpu, shard, dtype)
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


def _trial_chunk(length: int, cache: CacheLayout) -> Chunk:
    """All its keys go to one block, and it saves no state."""
    paged, stateless = [0] * -(-length // cache.block_size), [NO_BLOCK] * (length + 1)
    return Chunk(0, [0] * length, [paged if isinstance(group.spec, Paged) else stateless for group in cache.groups])


def _run_one_token(runner: CudaRunner, cache: CacheLayout) -> None:
    runner.start(StepPlan([_trial_chunk(1, cache)], [0]), [SamplingRules(temperature=0).draw(0, 0, [])])()


def _run_largest_step(runner: CudaRunner, cache: CacheLayout, blueprint: Blueprint, sequences: int) -> None:
    """The most rows and the most draws. Longer texts take no more: attention's buffers are fixed."""
    rows = min(blueprint.max_rows, sequences * blueprint.context)
    lengths = [rows // sequences + (index < rows % sequences) for index in range(sequences)]
    plan = StepPlan([_trial_chunk(length, cache) for length in lengths])
    plan.logit_rows.extend(range(sequences))
    rules = SamplingRules(logprobs_mode="raw", repetition_penalty=2)
    count = max(sequences, DRAWS_AT_ONCE)
    runner.start(plan, [rules.draw(index * sequences // count, index, [0]) for index in range(count)])()
