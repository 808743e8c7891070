"""Runs an encoder-decoder on a batch of rows: the encoder reads each prompt, and the decoder writes what follows it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutput

from framework import UnsupportedError
from framework_transformers.causal_model import Output, Shortcuts, Wanted, cache_argument, evaluating
from framework_transformers.placement import input_device


@dataclass
class EncodedState:
    cache: Any
    mask: torch.Tensor  # [row, position], 0 over the padding on the prompts' right
    encoded: torch.Tensor


class Seq2SeqModel:
    shortcuts = Shortcuts(cache=True, padding=True, chunks=True)

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache_argument = cache_argument(model)
        starts = (getattr(each, "decoder_start_token_id", None) for each in (model.generation_config, model.config))
        self._start = next((start for start in starts if start is not None), model.generation_config.bos_token_id)
        if not isinstance(self._start, int):
            raise UnsupportedError("this encoder-decoder names no token for its decoder to start with")

    def prefill(self, rows: Sequence[list[int]], wanted: Wanted) -> Output:
        width, device = max(map(len, rows)), input_device(self._model)
        ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
        with evaluating(self._model):
            encoded = self._model.get_encoder()(input_ids=ids, attention_mask=mask, return_dict=True).last_hidden_state
        return self._forward([[self._start]] * len(rows), EncodedState(None, mask, encoded), wanted)

    def decode(self, rows: Sequence[list[int]], state: EncodedState, new: int, wanted: Wanted) -> Output:
        return self._forward([row[-new:] for row in rows], state, wanted)

    def longest_step(self, state: EncodedState) -> int:
        return sys.maxsize

    def is_one_pass(self, prompt_length: int) -> bool:
        return False

    def select(self, state: EncodedState, rows: list[int]) -> None:
        indices = torch.tensor(rows, device=state.mask.device)
        state.mask, state.encoded = state.mask[indices], state.encoded[indices]
        state.cache.reorder_cache(indices)

    def merge(self, state: EncodedState, other: EncodedState) -> bool:
        return False

    def _forward(self, ids: list[list[int]], state: EncodedState, wanted: Wanted) -> Output:
        with evaluating(self._model):
            outputs = self._model(
                encoder_outputs=BaseModelOutput(last_hidden_state=state.encoded),
                attention_mask=state.mask,
                decoder_input_ids=torch.tensor(ids, device=state.mask.device),
                use_cache=True,
                output_hidden_states=wanted.hidden_states,
                return_dict=True,
                **{self._cache_argument: state.cache},
            )
        hidden = outputs.decoder_hidden_states[-1][:, -wanted.keep :] if wanted.hidden_states else None
        cache = next(value for value in outputs.values() if isinstance(value, Cache))
        return Output(outputs.logits[:, -wanted.keep :], replace(state, cache=cache), hidden)
