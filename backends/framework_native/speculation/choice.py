"""From the option `speculative` to its proposer."""

import dataclasses
from typing import Any

from framework import InvalidRequestError, UnsupportedError
from framework.backend import explain_failures
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.runner import HostKernels
from framework_native.loading import load_on_cpu
from framework_native.models.shard import Shard
from framework_native.models.sources import model_name, open_model
from framework_native.options import NativeOptions
from framework_native.scheduling.scheduler import Scheduler
from framework_native.speculation.draft import Draft, DraftModelProposer
from framework_native.speculation.ngram import NgramProposer
from framework_native.speculation.speculator import Proposer

_MODES = ("auto", "ngram", "off")


def has_draft_model(options: NativeOptions) -> bool:
    return options.speculative not in _MODES


def check_speculation(options: NativeOptions, gpu: int | None) -> None:
    if gpu is not None and options.speculative not in ("auto", "off"):
        raise UnsupportedError("speculative decoding runs only on the CPU")
    if has_draft_model(options) and options.tensor_parallel_size > 1:
        raise UnsupportedError("a draft model cannot go with tensor_parallel_size; speculative=ngram can")


def choose_proposer(
    blueprint: Blueprint, loaded: Loaded, kernels: HostKernels | None, tokenizer: Any
) -> Proposer | None:
    """A draft model shares `kernels` with the target, since two pools of threads would fight."""
    options = blueprint.options
    if kernels is not None:
        return _load_draft(blueprint, loaded, kernels, tokenizer)
    # Where the bits vary with the number of rows, speculation is left to those who ask for it.
    is_free = options.speculative == "auto" and blueprint.gpu is None and loaded.batch_invariant
    return NgramProposer() if is_free or options.speculative == "ngram" else None


def _load_draft(target: Blueprint, loaded: Loaded, kernels: HostKernels, tokenizer: Any) -> DraftModelProposer:
    name = target.options.speculative
    settings = {
        "revision": None,
        "max_model_len": None,
        "num_blocks": loaded.cache.num_blocks,
        "block_size": target.block_size,
    }
    options = target.options.model_copy(update=settings)
    with explain_failures(f"the draft model {model_name(name)}"):
        source = open_model(name, options)
        if source.checkpoint is not None and source.checkpoint.tokenizer().get_vocab() != tokenizer.get_vocab():
            raise InvalidRequestError(f"the draft model {name} has another tokenizer than {target.name}")
        small = dataclasses.replace(
            target, name=source.name, architecture=source.architecture, weights=source.weights, options=options
        )
        runner, its_loaded = load_on_cpu(small, Shard(0, 1), kernels)
    return DraftModelProposer(
        runner=runner,
        scheduler=Scheduler[Draft](its_loaded.cache, options.max_num_seqs, small.max_tokens, True),
        vocab_size=source.architecture.vocab_size,
        target_vocab_size=target.architecture.vocab_size,
        context=min(source.architecture.context, its_loaded.cache.num_blocks * small.block_size),
        shares_prefixes=options.enable_prefix_caching,
        relative_cost=min(1.0, its_loaded.weight_bytes / loaded.weight_bytes),
    )
