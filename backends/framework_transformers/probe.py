"""Finds which shortcuts a model takes by trying them, since no config or signature reliably says."""

import logging
from typing import Any

import torch

from framework_transformers.causal_model import CausalModel, Shortcuts, Wanted
from framework_transformers.placement import input_device
from framework_transformers.seq2seq_model import Seq2SeqModel

logger = logging.getLogger("framework.transformers")

_FASTEST_FIRST = tuple(
    Shortcuts(cache=True, positions=positions, padding=padding, chunks=chunks)
    for positions, padding in [(True, True), (True, False), (False, False)]
    for chunks in (True, False)
)


@torch.no_grad()
def fastest_faithful(model: Any, context: int) -> tuple[CausalModel | Seq2SeqModel, int]:
    """The model with the best shortcuts that leave its logits as they are, and its number of logits."""
    plain = Seq2SeqModel(model) if model.config.is_encoder_decoder else CausalModel(model, Shortcuts())
    vocab_size = plain.prefill([[0, 0]], Wanted()).logits.shape[-1]
    # Activated LoRA looks for its tokens in those of each pass, which the texts below would not show.
    is_activated = getattr(getattr(model, "active_peft_config", None), "alora_invocation_tokens", None)
    if isinstance(plain, Seq2SeqModel) or is_activated:
        return plain, vocab_size
    known_ids = min(vocab_size, model.config.get_text_config().vocab_size)
    long, short = ([known_ids * (3 + step) // 29 for step in steps] for steps in (range(6), range(10, 6, -1)))
    expected = {tuple(row): plain.prefill([row], Wanted()).logits[0, 0].float() for row in (long, short)}
    # Of the logits' spread. Rounding alone moves 16-bit logits by a few percent of it, and GPUs may round float32.
    is_narrow = model.dtype.itemsize < 4 or getattr(model, "is_quantized", False)  # whose kernels may use 16 bits
    tolerance = 0.2 if is_narrow else 1e-3 if input_device(model).type == "cpu" else 0.02

    for shortcuts in _FASTEST_FIRST:
        if shortcuts.padding and context > plain.dynamic_rope.start:  # the longest row would rotate the others
            continue
        candidate = CausalModel(model, shortcuts)
        row = short if shortcuts.padding else long
        try:
            logits = _rehearse(candidate, [long, row])
        except Exception as error:  # each model fails in its own way
            logger.debug("%s failed: %s", shortcuts, error)
            continue
        wanted = expected[tuple(row)]
        if logits is not None and (logits.float() - wanted).std() <= tolerance * wanted.std():
            return candidate, vocab_size
    logger.warning("this model keeps no cache that gives its own logits, so each step reads the whole text")
    return plain, vocab_size


def _rehearse(model: CausalModel, rows: list[list[int]]) -> torch.Tensor | None:
    """The second row's logits, after what serving does to a row: a batch, a cached step, and a neighbour leaving."""
    if model.shortcuts.positions and "position_ids" not in model.arguments:
        return None
    new = 2 if model.shortcuts.chunks else 1
    state = model.prefill([row[: -1 - new] for row in rows], Wanted()).state
    if state.cache is None:
        return None
    # Padding would leak into a recurrent state, and longrope picks its factors by the longest row.
    if model.shortcuts.padding and (model.rope_switch or not state.holds_only_keys_and_values()):
        return None
    state = model.decode([row[:-1] for row in rows], state, new, Wanted()).state
    model.select(state, [1])
    return model.decode(rows[1:], state, 1, Wanted()).logits[0, 0]
