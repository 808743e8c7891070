"""Keeping a job to one model: from run to run, and while it runs."""

from collections.abc import Collection
from typing import Any

from framework.apps.jobs.record import Difference
from framework.contract.errors import LoadError
from framework.runtime.engine import InferEngine
from framework.runtime.fingerprint import ModelOrigin, digest

# These change only how sums are rounded.
_ROUNDING = ("device", "kernels", "gpu", "batch_invariant")
_SAME_IN_FLOAT32 = ("avx2", "avx512", "neon")


def engine_settings(engine: InferEngine, adapters: Collection[str]) -> dict[str, Any]:
    """`adapters` are those that the job uses."""
    facts: dict[str, Any] = {"controller": None, "controller_arguments": {}, "options": {}} | engine.fingerprint()
    facts["options"] = {f"option {name}": each for name, each in facts["options"].items()}
    # A server's adapter is known only by its source.
    loaded = {name: each for name, each in engine.adapters.items() if name in adapters}
    facts["adapters"] = {
        f"adapter {name}": ModelOrigin(each).weights() or digest(each) for name, each in loaded.items()
    }
    if facts.get("dtype") == "float32" and facts.get("kernels") in _SAME_IN_FLOAT32 and not facts.get("quantization"):
        facts["kernels"] = "cpu"
    facts.pop("max_model_len", None)  # each task says when it matters
    return facts


def may_be_assumed(difference: Difference) -> bool:
    """Whether the user may know better, and say so with --assume-same-engine."""
    return difference.is_unidentified or difference.name.rpartition(" ")[2] in _ROUNDING


class ModelWatch:
    """Stops a job before it writes an answer from other weights than those it began with."""

    def __init__(self, engine: InferEngine, served: dict[str, Any] | None) -> None:
        """`served` is what a server's replies have said of its model so far. With None, they may say anything."""
        self._engine = engine
        self._version, self._adapters = engine.weight_version, dict(engine.adapters)
        self.served = served

    def check(self, adapter: str | None, weight_version: object, model: str | None = None) -> None:
        """Takes what an answer says of itself."""
        engine = self._engine
        if self._version is not None and {engine.weight_version, weight_version} - {self._version, None}:
            raise LoadError("the engine's weights were updated while the job ran")
        if adapter is not None and engine.adapters.get(adapter) != self._adapters.get(adapter):
            raise LoadError(f"the adapter {adapter!r:.80} was changed while the job ran")
        if self._version is None:
            self._check_server("weight_version", weight_version)
            if adapter is None and not engine.steered and model != engine.info.model:
                self._check_server("model", model or None)  # a hosted API names the snapshot behind an alias

    def _check_server(self, name: str, now: object) -> None:
        if self.served is None or now is None:
            return
        if name not in self.served:
            self.served = self.served | {name: now}  # a new dict, since the job's thread reads it
        elif self.served[name] != now:
            change = Difference(name, self.served[name], now)
            raise LoadError(f"the server's {change} (--assume-same-engine accepts that)")
