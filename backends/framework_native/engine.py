"""Puts the native engine together from a checkpoint."""

import logging
import os
from importlib.metadata import version
from typing import Any

from framework import EngineInfo, InvalidRequestError, UnsupportedError
from framework.backend import Checkpoint, ModelText, SteppingEngine, context_length, explain_failures
from framework.decoding import Writer
from framework_native import CAPABILITIES
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.interface import Runner
from framework_native.loading import load_rank
from framework_native.models.families import describe
from framework_native.models.weights import WeightFiles
from framework_native.options import NativeOptions
from framework_native.parallel.ranks import start_ranks
from framework_native.placement import choose_gpu
from framework_native.scheduling.block_pool import BlockPool
from framework_native.scheduling.scheduler import Scheduler
from framework_native.stepper import NativeStepper

logger = logging.getLogger("framework.native")


class NativeEngine(SteppingEngine):
    steered = True

    def __init__(self, model: Any, /, **given: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UnsupportedError("it loads a hub id or a folder; the transformers backend takes a model in memory")
        options = NativeOptions(**given)
        gpu = choose_gpu(options)
        checkpoint = Checkpoint(model, options)

        with explain_failures(checkpoint.name):
            architecture = describe(checkpoint, options)
            if (ranks := options.tensor_parallel_size) > architecture.query_heads:
                heads = architecture.query_heads
                raise InvalidRequestError(f"tensor_parallel_size is {ranks}, but the model has {heads} attention heads")
            context = context_length(options, architecture.context)
            tokenizer, generation_config = checkpoint.tokenizer(), checkpoint.generation_config()
            blueprint = Blueprint(
                name=checkpoint.name,
                architecture=architecture,
                weights=WeightFiles(checkpoint, architecture.names.prefix),
                options=options.model_copy(update={"tokenizer": None}),  # ranks need none, and it may not pickle
                context=context,
                gpu=gpu,
            )
            runner, loaded = load_rank(blueprint) if ranks == 1 else start_ranks(blueprint)

        try:
            for warning in loaded.warnings:
                logger.warning("%s", warning)
            context, context_option = _context_within_pool(blueprint, loaded.blocks)
            text = ModelText(
                tokenizer=tokenizer,
                generation_config=generation_config,
                vocab_size=architecture.vocab_size,
                context=context,
                context_option=context_option,
            )
            info = _info(blueprint, loaded, checkpoint.revision, context)
            capabilities = CAPABILITIES
            if ranks > 1:
                reason = "with tensor_parallel_size, the logits are in other processes"
                capabilities = capabilities.refused_when(
                    "logits_processors", lambda config: config.logits_processors, reason
                )
            super().__init__(_stepper(blueprint, loaded, runner), info, capabilities, text, options)
        except BaseException:
            runner.close()
            raise
        logger.info("%s: %s on %s, with %s kernels", info.model, info.dtype, info.device, info.kernels)


def _context_within_pool(blueprint: Blueprint, blocks: int) -> tuple[int, str]:
    """The longest text that can run, and the option that sets it."""
    held = blocks * blueprint.block_size
    if held >= blueprint.context:
        return blueprint.context, "max_model_len"
    level = logging.INFO if blueprint.options.num_blocks else logging.WARNING
    logger.log(level, "the KV pool of %d blocks limits the context to %d tokens", blocks, held)
    return held, "num_blocks"


def _stepper(blueprint: Blueprint, loaded: Loaded, runner: Runner) -> NativeStepper:
    options = blueprint.options
    scheduler = Scheduler[Writer](
        BlockPool(loaded.blocks),
        blueprint.block_size,
        options.max_num_seqs,
        blueprint.max_tokens,
        options.enable_prefix_caching,
    )
    return NativeStepper(scheduler, runner, loaded.weight_bytes, loaded.block_bytes, options.enable_jump_forward)


def _info(blueprint: Blueprint, loaded: Loaded, revision: str | None, context: int) -> EngineInfo:
    more: dict[str, Any] = {"tensor_parallel_size": blueprint.options.tensor_parallel_size, **loaded.details}
    return EngineInfo(
        backend="native",
        version=version("framework-infer"),
        model=blueprint.name,
        revision=revision,
        device="cpu" if blueprint.gpu is None else f"cuda:{blueprint.gpu}",
        dtype=str(loaded.dtype).removeprefix("torch."),
        kernels=loaded.kernels,
        threads=loaded.threads,
        max_model_len=context,
        batch_invariant=loaded.batch_invariant,
        **more,
    )
