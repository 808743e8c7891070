"""The file that a job's user names. Plain JSON Lines is the job's log itself; any other format is made from the log."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from framework.apps.jobs.compression import CODECS, compressing, plain_suffix
from framework.apps.jobs.extras import import_extra
from framework.apps.jobs.writers import Results, write_csv, write_json_lines, write_parquet
from framework.contract.errors import InvalidRequestError
from framework.runtime.fingerprint import file_digest

PARQUET = (".parquet", ".pq")
DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}

_UNWRITTEN = (
    *(".xlsx", ".xls", ".ods", ".arrow", ".feather", ".ipc", ".orc", ".avro"),
    *(".tgz", ".lzma", ".lz4", ".br", ".zip", ".7z", ".tar"),
    *(".pkl", ".pickle", ".npy", ".npz", ".pt", ".h5", ".hdf5", ".db", ".sqlite"),
)


def log_path(output: Path) -> Path:
    if output.suffix.lower() not in (*CODECS, *PARQUET, *DELIMITERS):
        return output
    real = output.resolve()
    return real.with_name(real.name + ".job.jsonl")


def require_writable(output: Path) -> None:
    """Before any work. Other programs go by a file's name."""
    suffix, codec = plain_suffix(output), CODECS.get(output.suffix.lower())
    if suffix in _UNWRITTEN or suffix in CODECS or (codec and suffix in PARQUET):
        raise InvalidRequestError(
            f"cannot write {output}: the output is JSON Lines, Parquet or CSV, so end its name in .jsonl, .jsonl.gz, "
            ".jsonl.zst, .parquet or .csv"
        )
    if suffix in PARQUET or codec == "zstd":
        import_extra("pyarrow", "zstd" if codec else "writing Parquet")


def export(output: Path, results: Results, note: Callable[[str], None]) -> None:
    """Replaces the file in one step, once `note` has the new one's digest."""
    real, suffix = output.resolve(), plain_suffix(output)
    partial = real.with_name(f".{real.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # left by a kill
        with _writing(partial, CODECS.get(output.suffix.lower())) as file:
            shutil.copymode(real if real.exists() else log_path(output), partial)
            if suffix in PARQUET:
                write_parquet(file, results)
            elif suffix in DELIMITERS:
                write_csv(file, results, DELIMITERS[suffix])
            else:
                write_json_lines(file, results)
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        note(file_digest(partial))
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path, codec: str | None) -> Iterator[BinaryIO]:
    with path.open("xb") as file, compressing(file, codec) if codec else contextlib.nullcontext(file) as stream:
        yield stream
