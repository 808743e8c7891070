"""The base of runners that finish a step before `start` returns."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels.interface import Model, ReadTokens, with_states
from framework_native.scheduling.plan import Plan

if TYPE_CHECKING:
    from framework_native.models.weights import Weights

# Logits are computed this many rows at a time, so their memory does not grow with the batch.
LOGIT_ROWS = 64


class InlineRunner(ABC):
    """`compute_logits` and `compute_states` work on the result of `forward`, and `sample` on those logits."""

    runs_ahead = False
    _model: Model

    @abstractmethod
    def forward(self, plan: Plan) -> None: ...

    @abstractmethod
    def compute_logits(self, rows: range) -> torch.Tensor:
        """For up to LOGIT_ROWS of the rows that wanted them. The tensor is valid until the next call."""

    @abstractmethod
    def sample(self, draws: Sequence[Draw]) -> list[Token | None]: ...

    @abstractmethod
    def compute_states(self, rows: range) -> torch.Tensor:
        """As `compute_logits`, but the hidden states after the final norm."""

    def start(self, plan: Plan, draws: Sequence[Draw]) -> ReadTokens:
        self.forward(plan)
        tokens: list[Token | None] = []
        for first, group in itertools.groupby(draws, lambda draw: draw.row - draw.row % LOGIT_ROWS):
            rows = range(first, min(first + LOGIT_ROWS, len(plan.logit_rows)))
            own = [draw._replace(row=draw.row - first) if first else draw for draw in group]
            self.compute_logits(rows)
            sampled = self.sample(own)
            if wanted := [draw.row for draw in own if draw.rules.hidden_states]:
                sampled = with_states(sampled, own, self.compute_states(rows).numpy()[wanted].tolist())
            tokens += sampled
        return lambda: tokens

    def update_weights(self, weights: "Weights") -> int:
        return self._model.update(weights)

    def wake(self) -> None:  # noqa: B027 (the system commits the cache's memory as it is touched)
        pass

    def interrupt(self) -> None:  # noqa: B027 (a step always ends)
        pass

    def close(self) -> None:  # noqa: B027 (the memory goes with the runner)
        pass
