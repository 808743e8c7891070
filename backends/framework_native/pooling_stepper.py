"""Steps of an embedding model or a classifier. They are scheduled as prompts are, and nothing is sampled."""

import itertools
from typing import Any

import numpy as np

from framework import EngineError
from framework.backend import Generation, finish_pooling
from framework.decoding import Writer
from framework_native.intake import Sequence
from framework_native.kernels.runner import StepError
from framework_native.scheduling.scheduler import ScheduledStep
from framework_native.stepper import NativeStepper


class PoolingStepper(NativeStepper):
    """A sequence wants the head's rows from its first pooled position on, so the prefix cache serves those before."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rows: dict[Generation, list[Any]] = {}  # of those that are part way through

    def remove(self, generation: Generation) -> None:
        self._rows.pop(generation, None)
        super().remove(generation)

    def run(self, step: ScheduledStep[Writer]) -> Any:
        try:
            return self.runner.head_rows(step.plan)
        except StepError as error:
            return str(error)

    def finish(self, step: ScheduledStep[Writer], output: Any) -> None:
        if isinstance(output, str):
            for sequence in step.sequences:
                sequence.owner.generation.fail(EngineError(output))
                self.remove(sequence.owner.generation)
            return
        self.scheduler.commit(step)
        end = 0
        for sequence, reads in itertools.groupby(step.read, lambda read: read[0]):
            positions = [position for _, position in reads]
            start, end = end, end + len(positions)
            if sequence in self.scheduler.cache.held:
                self._take(sequence, positions[0], output[start:end])

    def _take(self, sequence: Sequence, position: int, rows: Any) -> None:
        generation, is_finite = sequence.owner.generation, np.isfinite(rows).all()
        if not is_finite and self._recover(sequence, position, None):
            return
        self._rows.setdefault(generation, []).append(rows)
        if sequence.computed == len(sequence.tokens) or not is_finite:
            generation.cached_tokens = sequence.cached_tokens or 0
            finish_pooling(generation, np.concatenate(self._rows[generation]))
            self.remove(generation)
