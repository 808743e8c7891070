"""The base of runners that finish a step before `start` returns."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels.interface import ReadTokens
from framework_native.scheduling.plan import Plan

# Logits are computed this many rows at a time, so their memory does not grow with the batch.
LOGIT_ROWS = 64


class InlineRunner(ABC):
    """Each abstract method works on the result of the one above it."""

    runs_ahead = False

    @abstractmethod
    def forward(self, plan: Plan) -> None: ...

    @abstractmethod
    def compute_logits(self, rows: range) -> torch.Tensor:
        """For up to LOGIT_ROWS of the rows that wanted them. The tensor is valid until the next call."""

    @abstractmethod
    def sample(self, draws: Sequence[Draw]) -> list[Token | None]: ...

    def start(self, plan: Plan, draws: Sequence[Draw]) -> ReadTokens:
        self.forward(plan)
        tokens: list[Token | None] = []
        for first, group in itertools.groupby(draws, lambda draw: draw.row - draw.row % LOGIT_ROWS):
            self.compute_logits(range(first, min(first + LOGIT_ROWS, len(plan.logit_rows))))
            tokens += self.sample([draw._replace(row=draw.row - first) if first else draw for draw in group])
        return lambda: tokens

    def interrupt(self) -> None:  # noqa: B027 (a step always ends)
        pass

    def close(self) -> None:  # noqa: B027 (the memory goes with the runner)
        pass
