"""The record beside a job's output, of everything that decides its answers. docs/batch.md gives the format."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.contract.errors import InvalidRequestError

FORMAT = "framework-infer job"
FORMAT_VERSION = 1

_MAX_BYTES = 64 << 20


def record_path(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(real.name + ".job.json")


def read_record(path: Path) -> dict[str, Any] | None:
    """The recorded settings, if there is a record."""
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size < _MAX_BYTES else None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise InvalidRequestError(f"{path} is not a job's record, and is in the way of one; choose another output")
    if record.get("format_version") != FORMAT_VERSION or not isinstance(record.get("settings"), dict):
        raise InvalidRequestError(
            f"{path} has format version {record.get('format_version')!r:.20}, which this release cannot read; upgrade"
        )
    return dict(record["settings"])


def write_record(path: Path, settings: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, **notes, "settings": settings}
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("x", encoding="ascii") as file:
            print(json.dumps(record, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def differences(recorded: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """A setting that the record lacks is passed over, so that a later release can record more."""
    for name, now in json.loads(json.dumps(settings)).items():
        before = recorded.get(name, now)
        if isinstance(before, dict) and isinstance(now, dict):
            keys = [key for key in before | now if json.dumps(before.get(key)) != json.dumps(now.get(key))]
            yield from (_difference(key, before.get(key), now.get(key)) for key in keys)
        elif before != now:
            yield _difference(name, before, now)


def _difference(name: str, before: object, now: object) -> str:
    if any(str(value).startswith("sha256:") for value in (before, now)):
        return f"the {name} has changed"
    old, new = ("unset" if value is None else f"{value!r:.80}" for value in (before, now))
    return f"{name} was {old} and is now {new}"
