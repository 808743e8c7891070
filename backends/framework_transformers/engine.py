"""Puts the transformers backend together, from a checkpoint or a model in memory."""

import logging
import os
from importlib.metadata import version
from typing import Any

import torch
from pydantic import Field

from framework import EngineInfo, InvalidRequestError
from framework.backend import (
    Checkpoint,
    LocalOptions,
    ModelText,
    SteppingEngine,
    context_length,
    explain_failures,
    given_tokenizer,
)
from framework_transformers import CAPABILITIES
from framework_transformers.loading import check_given_model, load_model
from framework_transformers.probe import fastest_faithful
from framework_transformers.stepper import TransformersStepper

logger = logging.getLogger("framework.transformers")

_CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length", "seq_length")
_CONTEXT_IF_UNSTATED = 8192


class TransformersOptions(LocalOptions):
    max_num_seqs: int = Field(default=32, ge=1)
    max_num_batched_tokens: int = Field(default=2048, ge=1)  # prompts prefilled together, padding included
    enable_jump_forward: bool = True


class TransformersEngine(SteppingEngine):
    steered = True

    def __init__(self, model: Any, /, **given: Any) -> None:
        options = TransformersOptions(**given)
        if isinstance(model, str | os.PathLike):
            checkpoint = Checkpoint(model, options)
            name, revision, generation_config = checkpoint.name, checkpoint.revision, checkpoint.generation_config()
            config, tokenizer = checkpoint.config(), checkpoint.tokenizer()
            model = load_model(checkpoint, config, options)
        else:
            check_given_model(model, options)
            if options.tokenizer is None:
                raise InvalidRequestError("a model in memory needs its tokenizer: load_engine(model, tokenizer=...)")
            name, revision = model.config.name_or_path or type(model).__name__, None
            generation_config, tokenizer = model.generation_config.to_diff_dict(), given_tokenizer(options)

        with explain_failures(name):
            causal_model, vocab_size = fastest_faithful(model)
        context = _context(model.config.get_text_config(), options)
        info = EngineInfo(
            backend="transformers",
            version=version("transformers"),
            model=name,
            revision=revision,
            device=str(model.device),
            dtype=str(model.dtype).removeprefix("torch."),
            kernels=model.config._attn_implementation,
            threads=torch.get_num_threads(),
            max_model_len=context,
        )
        text = ModelText(
            tokenizer=tokenizer,
            generation_config=generation_config,
            vocab_size=vocab_size,
            context=context,
        )
        stepper = TransformersStepper(
            causal_model, options.max_num_seqs, options.max_num_batched_tokens, options.enable_jump_forward
        )
        super().__init__(stepper, info, CAPABILITIES, text, options)
        logger.info("%s: %s on %s, %d threads", info.model, info.dtype, info.device, info.threads)


def _context(config: Any, options: LocalOptions) -> int:
    stated = (getattr(config, name, None) for name in _CONTEXT_SETTINGS)
    trained = next((length for length in stated if isinstance(length, int) and length > 0), None)
    if trained is None:
        return options.max_model_len or _CONTEXT_IF_UNSTATED
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        trained = max(trained, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return context_length(options, trained)
