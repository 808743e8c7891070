"""What the shared flags ask for, and loading that engine."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import framework


@dataclass(frozen=True)
class Setup:
    """What the shared flags ask for. Loading is a step of its own, so that a command can check its input first."""

    model: str
    backend: str
    options: dict[str, Any]
    config: framework.RequestConfig
    controller: str | None = None

    def load(self, adapters: Mapping[str, str] | None = None) -> framework.BaseInferEngine:
        """`adapters` are paths by name, as `parse_adapters` gives them."""
        from framework.runtime.bare import as_engine  # slow to import

        with contextlib.ExitStack() as on_failure:
            engine = on_failure.enter_context(self._load_without_collecting())
            for name, path in (adapters or {}).items():
                as_engine(engine).load_adapter(name, path)
            on_failure.pop_all()
        return engine

    def _load_without_collecting(self) -> framework.BaseInferEngine:
        if "torch" in sys.modules or not gc.isenabled():
            return self._load()
        # The first load makes a million objects that all stay, and looking for garbage among them is a fifth of it.
        gc.disable()
        try:
            return self._load()
        finally:
            gc.freeze()
            gc.enable()

    def _load(self) -> framework.BaseInferEngine:
        if self.controller is not None:
            return framework.load_engine(
                self.model,
                "controller",
                controller=self.controller,
                inner_backend=self.backend,
                inner_options=self.options,
            )
        return framework.load_engine(self.model, self.backend, **self.options)
