"""A race's measurements as they are stored, and the ratios that follow from them."""

import statistics
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from benchmarks.errors import BenchmarkError
from benchmarks.other_runners import PERPLEXITY
from benchmarks.rows import BEST_PEER, LIMIT
from benchmarks.runner import Figures
from framework.apps.bench.workloads import SECONDS

NATIVE = "native"
_SHARE_OF_LIMIT = 0.9  # meets a target that lies beyond the hardware


def merit(unit: str, value: float) -> float:
    """More is better."""
    return 1 / value if unit in (SECONDS, PERPLEXITY) else value


def save(path: Path, record: BaseModel) -> None:
    """Whole or not at all, whenever the race is interrupted."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(record.model_dump_json(indent=1) + "\n")
    partial.replace(path)


class Entry(BaseModel):
    """One variant of one engine in one row."""

    engine: str
    variant: str = ""
    is_peer: bool = False
    version: str | None = None
    trial: Figures | None = None
    trial_share: float | None = None  # of the best peer's, on the unit where it does best
    rounds: list[Figures] = []
    error: str | None = None

    def values(self, unit: str) -> list[float]:
        return [figures[unit] for figures in self.rounds if unit in figures]

    def median(self, unit: str) -> float:
        return statistics.median(self.values(unit))

    def merit(self, unit: str) -> float:
        return merit(unit, self.median(unit))


class RowResult(BaseModel):
    name: str
    units: list[str]
    targets: dict[str, float]
    entries: list[Entry] = []
    missing: dict[str, str] = {}
    seconds: float = 0  # that the row took, loading included

    def best(self, name: str, unit: str) -> Entry | None:
        """Of an engine's variants, or of all the peers."""
        named = [entry for entry in self.entries if (entry.is_peer if name == BEST_PEER else entry.engine == name)]
        return max((entry for entry in named if entry.values(unit)), key=lambda entry: entry.merit(unit), default=None)

    def ratio(self, name: str, unit: str) -> float | None:
        """Above 1, native is ahead. Only rounds that both ran count, since the machine's speed drifts."""
        ours, theirs = self.best(NATIVE, unit), self.best(name, unit)
        if ours is None or theirs is None:
            return None
        pairs = zip(ours.values(unit), theirs.values(unit), strict=False)
        return statistics.median(merit(unit, own) / merit(unit, other) for own, other in pairs)

    def verdict(self, name: str, unit: str) -> Literal["met", "met at the limit", "missed", "not run"]:
        ratio, of_limit = self.ratio(name, unit), self.ratio(LIMIT, unit)
        if ratio is None:
            return "not run"
        if ratio >= self.targets[name]:
            return "met"
        is_at_limit = of_limit is not None and of_limit >= _SHARE_OF_LIMIT and of_limit * self.targets[name] / ratio > 1
        return "met at the limit" if name == BEST_PEER and is_at_limit else "missed"


class Memory(BaseModel):
    peak_bytes: int
    weight_bytes: int
    kv_bytes: int


class Results(BaseModel):
    format_version: Literal[1] = 1
    model: str
    cpu: str
    threads: int
    command: str
    trials_model: str  # on which the peers' settings were chosen
    rows: list[RowResult] = []
    memory: Memory | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise BenchmarkError(f"cannot read {path}: {error.strerror}") from None
        except ValidationError:
            raise BenchmarkError(f"{path} does not hold a race's results in format 1") from None
