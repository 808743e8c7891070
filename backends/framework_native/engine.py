"""Puts the native engine together from a checkpoint."""

import logging
import os
from importlib.metadata import version
from typing import Any

from framework import EngineInfo, UnsupportedError
from framework.backend import (
    Checkpoint,
    ModelText,
    SteppingEngine,
    available_memory,
    context_length,
    explain_failures,
    require_memory,
)
from framework_native import CAPABILITIES
from framework_native.kernels import choose_kernels
from framework_native.kernels.interface import CacheShape
from framework_native.models.decoder import Decoder
from framework_native.models.families import describe
from framework_native.models.weights import WeightFiles
from framework_native.options import NativeOptions
from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.scheduler import Scheduler
from framework_native.stepper import Choices, NativeStepper

logger = logging.getLogger("framework.native")

_DEFAULT_POOL_BYTES = 4 << 30


class NativeEngine(SteppingEngine):
    def __init__(self, model: Any, /, **given: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UnsupportedError("it loads a hub id or a folder; the transformers backend takes a model in memory")
        options = NativeOptions(**given)
        if options.device not in ("auto", "cpu"):
            raise UnsupportedError(f"it runs on the CPU; the transformers backend can use device={options.device}")
        checkpoint = Checkpoint(model, options)

        with explain_failures(checkpoint.name):
            architecture = describe(checkpoint, options)
            context = context_length(options, architecture.context)
            tokenizer = checkpoint.tokenizer()
            weights = WeightFiles(checkpoint, architecture.names.prefix)
            kernels = choose_kernels(options, weights.matrix_dtypes)

            weight_bytes = weights.size(kernels.stored_dtype)
            require_memory(weight_bytes, f"the weights of {checkpoint.name}", "choose a smaller model")
            shape = CacheShape(options.block_size, architecture.layers, architecture.kv_heads, architecture.head_dim)
            block_bytes = shape.block_bytes(kernels.dtype)
            blocks = _pool_blocks(options, context, block_bytes, weight_bytes)

            decoder = Decoder(architecture, weights, kernels)
            runner = kernels.runner(decoder, shape, blocks, options.max_num_batched_tokens)

        context_option = "max_model_len"
        if blocks * options.block_size < context:
            context, context_option = blocks * options.block_size, "num_blocks"
            level = logging.INFO if options.num_blocks else logging.WARNING
            logger.log(level, "the KV pool of %d blocks limits the context to %d tokens", blocks, context)
        scheduler = Scheduler[Choices](
            BlockPool(blocks),
            options.block_size,
            options.max_num_seqs,
            options.max_num_batched_tokens,
            options.enable_prefix_caching,
        )
        info = EngineInfo(
            backend="native",
            version=version("framework-infer"),
            model=checkpoint.name,
            revision=checkpoint.revision,
            device="cpu",
            dtype=str(kernels.dtype).removeprefix("torch."),
            kernels=kernels.name,
            threads=kernels.threads,
            max_model_len=context,
            batch_invariant=kernels.batch_invariant,
        )
        text = ModelText(
            tokenizer=tokenizer,
            generation_config=checkpoint.generation_config(),
            vocab_size=architecture.vocab_size,
            context=context,
            context_option=context_option,
        )
        super().__init__(NativeStepper(scheduler, runner, weight_bytes, block_bytes), info, CAPABILITIES, text, options)
        logger.info("%s: %s on %s kernels, %d threads", info.model, info.dtype, info.kernels, info.threads)


def _pool_blocks(options: NativeOptions, context: int, block_bytes: int, weight_bytes: int) -> int:
    """By default 4 GiB or one full context, whichever is more, within half the memory that the weights leave."""
    blocks = options.num_blocks
    if blocks is None:
        one_context = -(-context // options.block_size)
        wanted = max(_DEFAULT_POOL_BYTES // block_bytes, one_context)
        blocks = max(1, min(wanted, (available_memory() - weight_bytes) // 2 // block_bytes))
    require_memory(weight_bytes + blocks * block_bytes, f"the weights and {blocks} KV blocks", "lower num_blocks")
    return blocks
