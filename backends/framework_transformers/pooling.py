"""Embedding models and classifiers, encoders included. Inputs of like length share a forward pass."""

import inspect
import itertools
from typing import Any

import torch

from framework import EngineError, EngineStats
from framework.backend import Generation, Pooler, engine_error, finish_pooling
from framework_transformers.adapters import Adapters
from framework_transformers.causal_model import evaluating
from framework_transformers.placement import input_device

_CANDIDATES = 2048  # of the oldest inputs, among which a batch is chosen
_MOST_PADDING = 1.25  # of a batch's size, with padding over without


class PoolingStepper:
    def __init__(self, adapters: Adapters[Any], pooler: Pooler, max_seqs: int, max_tokens: int) -> None:
        self._adapters, model = adapters, adapters.base
        self._pooler = pooler
        self._max_tokens = max_tokens
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        # A decoder finds each row's last token by the padding's id.
        self._max_seqs = 1 if self._pad_id is None and pooler.task == "classify" else max_seqs
        bare = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._arguments = set(inspect.signature(getattr(bare, "_orig_mod", bare).forward).parameters)
        self._waiting: dict[Generation, Any] = {}  # with their models
        self._model = model  # of the batch that runs
        self._running = 0

    def add(self, generation: Generation) -> None:
        if (model := self._adapters.pin(generation)) is not None:
            self._waiting[generation] = model

    def remove(self, generation: Generation) -> None:
        self._waiting.pop(generation, None)

    def schedule(self) -> list[Generation] | None:
        """The oldest input, and those of its adapter that are nearest to it in length."""
        self._model = next(iter(self._waiting.values()), self._adapters.base)
        oldest = itertools.islice(self._waiting.items(), _CANDIDATES)
        candidates = [(each, len(each.request.prompt_token_ids)) for each, model in oldest if model is self._model]
        batch: list[Generation] = []
        width = tokens = 0
        for generation, length in sorted(candidates, key=lambda each: abs(each[1] - candidates[0][1]))[
            : self._max_seqs
        ]:
            width, tokens = max(width, length), tokens + length
            if batch and width * (len(batch) + 1) > min(self._max_tokens, tokens * _MOST_PADDING):
                break
            batch.append(generation)
            del self._waiting[generation]
        self._running = len(batch)
        return batch or None

    def run(self, batch: list[Generation]) -> list[Any] | EngineError:
        try:
            with torch.no_grad(), evaluating(self._model):
                outputs = self._forward(batch).to("cpu", torch.float32).numpy()
        except Exception as cause:  # out of memory, say: the engine goes on
            return engine_error("the model failed", cause)
        if outputs.ndim == 2:  # the model has pooled them
            return list(outputs[:, None])
        requests = [generation.request for generation in batch]
        return [
            rows[request.pooling.first if request.pooling else 0 : len(request.prompt_token_ids)]
            for rows, request in zip(outputs, requests, strict=True)
        ]

    def finish(self, batch: list[Generation], results: list[Any] | EngineError) -> None:
        self._running = 0
        for index, generation in enumerate(batch):
            if isinstance(results, EngineError):
                generation.fail(results)
            else:
                finish_pooling(generation, results[index])

    def stats(self) -> EngineStats:
        return EngineStats(running=self._running, waiting=len(self._waiting))

    def flush_cache(self) -> None:
        """Nothing is kept from one request to the next."""

    def _forward(self, batch: list[Generation]) -> torch.Tensor:
        ids = [generation.request.prompt_token_ids for generation in batch]
        width = max(map(len, ids))

        def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=input_device(self._model))

        inputs: dict[str, Any] = {
            "input_ids": padded(ids, self._pad_id or 0),
            "attention_mask": padded([[1] * len(row) for row in ids], 0),
        }
        types = [(each.request.pooling and each.request.pooling.token_type_ids) or [] for each in batch]
        if any(types) and "token_type_ids" in self._arguments:
            inputs["token_type_ids"] = padded(types, 0)
        if "use_cache" in self._arguments:
            inputs["use_cache"] = False
        if self._pooler.task != "embed":
            logits: torch.Tensor = self._model(**inputs, return_dict=True).logits
            return logits
        # A model in memory may have a head, which is not wanted.
        model = self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model
        body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        states: torch.Tensor = body(**inputs, return_dict=True).last_hidden_state
        return states
