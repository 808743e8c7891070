"""The figures of short trials, kept on disk, so that a race spends its time on each peer's best settings."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from benchmarks.errors import BenchmarkError
from benchmarks.results import Entry, save
from benchmarks.runner import Figures


class _Stored(BaseModel):
    format_version: Literal[1] = 1
    figures: dict[str, Figures] = {}


class Trials:
    def __init__(self, path: Path, cpu: str, threads: int, model: str) -> None:
        self._path, self._conditions = path, f"{cpu} | {threads} threads | {model}"

    def get(self, row: str, entry: Entry) -> Figures | None:
        return self._read().figures.get(self._key(row, entry))

    def put(self, row: str, entry: Entry, figures: Figures) -> None:
        stored = self._read()
        stored.figures[self._key(row, entry)] = figures
        save(self._path, stored)

    def _key(self, row: str, entry: Entry) -> str:
        return f"{self._conditions} | {row} | {entry.engine} | {entry.variant}"

    def _read(self) -> _Stored:
        try:
            return _Stored.model_validate_json(self._path.read_bytes()) if self._path.exists() else _Stored()
        except ValidationError:
            raise BenchmarkError(f"{self._path} does not hold trials in format 1; delete it") from None
