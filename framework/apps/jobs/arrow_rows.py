"""Rows from Parquet, Arrow and the datasets library, a batch at a time."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from framework.apps.jobs.extras import import_extra
from framework.apps.jobs.pandas_index import with_stored_index
from framework.apps.jobs.row import Row
from framework.contract.errors import InvalidRequestError, one_line

BATCH_ROWS = 64
JSON_TEXT = {b"framework-infer": b"json"}  # marks a column whose values had no one type, and are stored as JSON

_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def is_parquet(stream: io.BufferedReader, suffix: str) -> bool:
    return suffix == ".parquet" or stream.peek(5).startswith(b"PAR1\x15")


def is_arrow(stream: io.BufferedReader, suffix: str) -> bool:
    return suffix in (".arrow", ".feather", ".ipc") or stream.peek(8).startswith((_ARROW_FILE, _ARROW_STREAM))


def file_batches(stream: io.BufferedReader, path: Path, *, with_index: bool = True) -> Iterator[Any]:
    kind = "Parquet" if is_parquet(stream, path.suffix.lower()) else "Arrow"
    pyarrow = import_extra("pyarrow", f"reading {kind}")
    try:
        if kind == "Parquet":
            parquet = import_extra("pyarrow.parquet", "reading Parquet")
            file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            batches = file.iter_batches(BATCH_ROWS, use_threads=False)
            yield from with_stored_index(batches, file.metadata.num_rows) if with_index else batches
            return
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        if stream.peek(8).startswith(_ARROW_FILE):
            file = pyarrow.ipc.open_file(stream, options=options)
            stored: Iterator[Any] = map(file.get_batch, range(file.num_record_batches))
            if b"pandas" in (file.schema.metadata or {}):
                rows = sum(file.get_batch(index).num_rows for index in range(file.num_record_batches))
                stored = with_stored_index(stored, rows)
        else:
            stored = pyarrow.ipc.open_stream(stream, options=options)
        for batch in stored:
            batch.validate(full=True)  # a damaged offset would otherwise be followed
            yield from sliced(batch)
            del batch  # or two would be held while the next is read
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"cannot read {path} as {kind} ({one_line(error)})") from None


def sliced(table: Any) -> Iterator[Any]:
    return (table.slice(start, BATCH_ROWS) for start in range(0, table.num_rows, BATCH_ROWS))


def batch_rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            twice = max(batch.schema.names, key=batch.schema.names.count)
            raise InvalidRequestError(f"{name} has several columns named {twice!r}; rename one")
        decoders = {field.name: decode for field in batch.schema if (decode := json_decoder(field))}
        try:
            rows = [row | {key: decode(row[key]) for key, decode in decoders.items()} for row in batch.to_pylist()]
        except (ValueError, OverflowError, RecursionError) as error:
            raise InvalidRequestError(f"cannot read {name} after row {number} ({one_line(error)})") from None
        for row in rows:
            yield Row(number := number + 1, row)


def json_decoder(field: Any) -> Callable[[Any], Any] | None:
    """For a field with JSON text in it, as the datasets library stores messages whose keys vary."""
    kind = field.type
    if field.metadata == JSON_TEXT or getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: None if value is None else json.loads(value)
    if hasattr(kind, "value_field") and (item := json_decoder(kind.value_field)):
        return lambda value: value and [item(each) for each in value]
    children = map(kind.field, range(kind.num_fields)) if str(kind).startswith("struct") else ()
    if inner := {child.name: decode for child in children if (decode := json_decoder(child))}:
        return lambda value: value and value | {key: decode(value[key]) for key, decode in inner.items()}
    return None
