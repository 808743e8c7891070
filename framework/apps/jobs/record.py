"""The record beside a job's output, of everything that decides its answers. docs/batch.md gives the format."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from framework.contract.errors import InvalidRequestError
from framework.runtime.fingerprint import UNIDENTIFIED

FORMAT = "framework-infer job"
FORMAT_VERSION = 2

_MAX_BYTES = 64 << 20


@dataclass
class JobRecord:
    settings: dict[str, Any] = field(default_factory=dict)
    ordered: list[dict[str, Any]] = field(default_factory=list)  # the size and digest of the output, when put in order
    exported: list[str] = field(default_factory=list)  # digests of the Parquet, CSV or compressed file that it wrote
    format_version: int = FORMAT_VERSION


def record_path(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(real.name + ".job.json")


def read_record(path: Path) -> JobRecord | None:
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size < _MAX_BYTES else None
    except (ValueError, RecursionError):
        record = None
    match record:
        case {"format": "framework-infer job", "format_version": 1, "settings": dict(settings)}:
            return JobRecord(settings, format_version=1)
        case {"format": "framework-infer job", "format_version": 2, "settings": dict(settings), "ordered": [*ordered]}:
            exported = record.get("exported") if record else None
            stamps = [each for each in ordered if isinstance(each, dict)]
            return JobRecord(settings, stamps, exported if isinstance(exported, list) else [])
        case {"format": "framework-infer job", "format_version": int(later)} if later > FORMAT_VERSION:
            raise InvalidRequestError(f"{path} has format version {later}, which this release cannot read; upgrade")
    raise InvalidRequestError(f"{path} is not a job's record, and is in the way of one; choose another output")


def write_record(path: Path, record: JobRecord, input_name: str) -> None:
    notes = {"release": version("framework-infer"), "input_name": input_name}
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **notes}
    content |= {"settings": record.settings, "ordered": record.ordered, "exported": record.exported}
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("x", encoding="ascii") as file:
            print(json.dumps(content, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Difference(NamedTuple):
    name: str
    before: Any
    now: Any

    @property
    def is_unidentified(self) -> bool:
        values = (self.before, self.now)
        return None not in values and any(str(value).startswith(UNIDENTIFIED) for value in values)

    def __str__(self) -> str:
        if self.is_unidentified:
            return f"the {self.name} cannot be identified"
        if any(str(value).startswith(("sha256:", UNIDENTIFIED)) for value in (self.before, self.now)):
            return f"the {self.name} {'have' if self.name.endswith('s') else 'has'} changed"
        old, new = ("unset" if value is None else f"{value!r:.80}" for value in (self.before, self.now))
        return f"{self.name} was {old} and is now {new}"


def differences(recorded: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[Difference]:
    """A setting that the record lacks is passed over, so that a later release can record more."""
    for name, now in json.loads(json.dumps(settings)).items():
        before = recorded.get(name, now)
        if isinstance(before, dict) and isinstance(now, dict):
            keys = [key for key in before | now if json.dumps(before.get(key)) != json.dumps(now.get(key))]
            yield from (Difference(key, before.get(key), now.get(key)) for key in keys)
        elif before != now:
            yield Difference(name, before, now)
