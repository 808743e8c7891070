"""From the option `speculative` to its proposer."""

import dataclasses
from typing import Any, NamedTuple

from framework import InvalidRequestError, UnsupportedError
from framework.backend import explain_failures
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.choice import choose_kernels
from framework_native.kernels.runner import HostKernels, Runner
from framework_native.loading import load_on_cpu, load_rank
from framework_native.models.shard import Shard
from framework_native.models.sources import model_name, open_model
from framework_native.options import NativeOptions
from framework_native.scheduling.scheduler import Scheduler
from framework_native.speculation.draft import Draft, DraftModelProposer
from framework_native.speculation.ngram import NgramProposer
from framework_native.speculation.speculator import MOST_SEQUENCES, Proposer

_MODES = ("auto", "ngram", "off")
_GPU_DRAFT_POOL_TOKENS = 32_768


class DraftModel(NamedTuple):
    blueprint: Blueprint
    runner: Runner
    loaded: Loaded


def has_draft_model(options: NativeOptions) -> bool:
    return options.speculative not in _MODES


def check_speculation(options: NativeOptions) -> None:
    if has_draft_model(options) and options.tensor_parallel_size > 1:
        raise UnsupportedError("a draft model cannot go with tensor_parallel_size; speculative=ngram can")


def choose_proposer(blueprint: Blueprint, loaded: Loaded, draft: DraftModel | None) -> Proposer | None:
    options = blueprint.options
    if draft is not None:
        cache, architecture = draft.loaded.cache, draft.blueprint.architecture
        return DraftModelProposer(
            runner=draft.runner,
            scheduler=Scheduler[Draft](cache, draft.blueprint.options.max_num_seqs, blueprint.max_tokens, True),
            vocab_size=architecture.vocab_size,
            target_vocab_size=blueprint.architecture.vocab_size,
            context=min(draft.blueprint.context, cache.num_blocks * cache.block_size),
            shares_prefixes=options.enable_prefix_caching,
            relative_cost=min(1.0, draft.loaded.weight_bytes / loaded.weight_bytes),
        )
    # Where the bits vary with the number of rows, or the gain has not been timed, it is left to those who ask for it.
    is_free = options.speculative == "auto" and blueprint.gpu is None and loaded.batch_invariant
    return NgramProposer() if is_free or options.speculative == "ngram" else None


def load_with_draft(target: Blueprint, tokenizer: Any) -> tuple[Runner, Loaded, DraftModel]:
    if target.gpu is None:
        # They share the kernels, since two pools of threads would fight.
        kernels = choose_kernels(target.options, target.weights.unquantised_dtypes)
        runner, loaded = load_on_cpu(target, Shard(0, 1), kernels)
        return runner, loaded, _load_draft(target, tokenizer, loaded.cache.num_blocks, kernels)
    # The draft model first, since the target's pool takes all the memory that is left.
    tokens = min(_GPU_DRAFT_POOL_TOKENS, MOST_SEQUENCES * target.context)
    draft = _load_draft(target, tokenizer, target.options.num_blocks or -(-tokens // target.block_size), None)
    try:
        taken = draft.loaded.weight_bytes + draft.loaded.cache.total_bytes
        return *load_rank(dataclasses.replace(target, draft_bytes=taken)), draft
    except BaseException:
        draft.runner.close()
        raise


def _load_draft(target: Blueprint, tokenizer: Any, num_blocks: int, kernels: HostKernels | None) -> DraftModel:
    name, sequences = target.options.speculative, min(target.options.max_num_seqs, MOST_SEQUENCES)
    settings = {"revision": None, "max_model_len": None, "num_blocks": num_blocks, "max_num_seqs": sequences}
    options = target.options.model_copy(update=settings)
    with explain_failures(f"the draft model {model_name(name)}"):
        source = open_model(name, options, merge_adapter=True)
        if source.pooler is not None:
            raise InvalidRequestError(f"the draft model {name} embeds or classifies text, and does not write it")
        if source.checkpoint is not None and source.checkpoint.tokenizer().get_vocab() != tokenizer.get_vocab():
            raise InvalidRequestError(f"the draft model {name} has another tokenizer than {target.name}")
        small = Blueprint(
            name=source.name,
            architecture=source.architecture,
            weights=source.weights,
            options=options,
            context=min(target.context, source.architecture.context),
            gpu=target.gpu,
        )
        return DraftModel(small, *(load_rank(small) if kernels is None else load_on_cpu(small, Shard(0, 1), kernels)))
