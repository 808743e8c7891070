"""Makes the CPU's runner run ahead, as a GPU's does: it gets each step before the last one's tokens are read."""

import contextlib
import dataclasses

import pytest

from framework_native import engine as native_engine
from framework_native.scheduling.plan import placeholder


class Ahead:
    runs_ahead = True

    def __init__(self, runner):
        self.runner, self.drawn = runner, []

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def filled(self, tokens):
        return [token if token >= 0 else getattr(self.drawn[placeholder(token)], "id", 0) for token in tokens]

    def start(self, plan, draws):
        chunks = [chunk._replace(tokens=self.filled(chunk.tokens)) for chunk in plan.chunks]
        draws = [draw._replace(history=self.filled(draw.history)) for draw in draws]
        read = self.runner.start(dataclasses.replace(plan, chunks=chunks), draws)
        self.drawn = read()
        return read


@contextlib.contextmanager
def running_ahead():
    """For the engines that are loaded inside it."""

    def load(*arguments, load=native_engine._load):
        runner, *rest = load(*arguments)
        return Ahead(runner), *rest

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_engine, "_load", load)
        yield
