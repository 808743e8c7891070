"""The base of runners that finish a step before `start` returns."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels.hooks import HostHooks, LayerHook
from framework_native.kernels.runner import Model, ReadTokens, Routes, with_routes, with_states
from framework_native.kernels.weights import LoraDelta
from framework_native.models.adapter import Adapter
from framework_native.models.weights import Weights
from framework_native.scheduling.plan import StepPlan

# Logits are computed this many rows at a time, so their memory does not grow with the batch.
LOGIT_ROWS = 64

Packed = TypeVar("Packed")


class InlineRunner(ABC, Generic[Packed]):
    """`compute_logits` and `compute_states` work on the result of `forward`, and `sample` on those logits."""

    runs_ahead = False

    def __init__(self, model: Model) -> None:
        self._model = model
        self._hooks = HostHooks()
        self._adapters: dict[str, Packed] = {}

    @abstractmethod
    def forward(self, plan: StepPlan) -> None: ...

    @abstractmethod
    def forward_with_routes(self, plan: StepPlan) -> Routes:
        """The last layers have only the rows that want logits."""

    @abstractmethod
    def compute_logits(self, rows: range) -> torch.Tensor:
        """For up to LOGIT_ROWS of the rows that wanted them. The tensor is valid until the next call."""

    @abstractmethod
    def sample(self, draws: Sequence[Draw]) -> list[Token | None]: ...

    @abstractmethod
    def compute_states(self, rows: range) -> torch.Tensor:
        """As `compute_logits`, but the hidden states after the final norm."""

    @abstractmethod
    def pack_adapter(self, deltas: Iterable[LoraDelta]) -> Packed: ...

    def start(self, plan: StepPlan, draws: Sequence[Draw]) -> ReadTokens:
        routes: Routes = ()
        if plan.logs_routes:
            kept, layers = plan.logit_rows, self.forward_with_routes(plan)
            routes = [each if len(each) == len(kept) else [each[row] for row in kept] for each in layers]
        else:
            self.forward(plan)
        self._hooks.planned = {}
        tokens: list[Token | None] = []
        for first, group in itertools.groupby(draws, lambda draw: draw.row - draw.row % LOGIT_ROWS):
            rows = range(first, min(first + LOGIT_ROWS, len(plan.logit_rows)))
            own = [draw._replace(row=draw.row - first) if first else draw for draw in group]
            self.compute_logits(rows)
            sampled = self.sample(own)
            if wanted := [draw.row for draw in own if draw.rules.hidden_states]:
                sampled = with_states(sampled, own, self.compute_states(rows).numpy()[wanted].tolist())
            tokens += sampled
        return lambda: with_routes(tokens, draws, routes) if routes else tokens

    def head_rows(self, plan: StepPlan) -> Any:
        self.forward(plan)
        rows = range(len(plan.logit_rows))
        parts = [self.compute_logits(rows[first : first + LOGIT_ROWS]).numpy().copy() for first in rows[::LOGIT_ROWS]]
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)

    def set_hooks(self, hooks: Mapping[int, LayerHook]) -> None:
        self._hooks.planned = hooks

    def read_activations(self) -> dict[int, Any]:
        activations, self._hooks.activations = self._hooks.activations, {}
        return activations

    def update_weights(self, weights: Weights) -> int:
        return self._model.update(weights)

    def load_adapter(self, adapter: Adapter) -> None:
        if adapter.digest not in self._adapters:
            self._adapters[adapter.digest] = self.pack_adapter(self._model.lora_deltas(adapter))

    def unload_adapter(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    def release_weights(self) -> None:
        self._model.release()

    def wake(self) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        pass
