"""The rows of any input file, read one at a time."""

import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TextIO, get_args

from framework.apps.jobs.json_rows import json_document, json_lines
from framework.apps.jobs.row import Row
from framework.apps.jobs.table_format import Quoting
from framework.apps.jobs.table_rows import table_rows
from framework.apps.jobs.text import MAX_ROW_LENGTH, NOT_UTF8, as_text, is_undecoded, not_utf16, numbered_lines
from framework.contract.errors import InvalidRequestError, missing_extra, one_line, unknown_name

_TABLES = (".csv", ".tsv", ".tab", ".xlsx", ".xls")
_HEAD_LENGTH = 1 << 16
_PARQUET_ROWS = 64


def read_rows(
    path: Path,
    wanted: Collection[str] = (),
    *,
    whole: bool = False,
    quoting: Quoting = "auto",
    read_table: Callable[[TextIO, str, Collection[str], Quoting], Iterator[Row]] = table_rows,
) -> Iterator[Row]:
    """`wanted` are the columns by which a table's header is known. With `whole`, the file is one text."""
    if quoting not in get_args(Quoting):
        raise InvalidRequestError(unknown_name("quoting", str(quoting), get_args(Quoting)))
    name, suffix = str(path), path.suffix.lower()
    try:
        with path.open("rb") as stream:
            if suffix == ".parquet" or stream.peek(5).startswith(b"PAR1\x15"):
                yield from _parquet_rows(stream, path)
                return
            with as_text(stream, name) as text:
                if whole:
                    yield _whole_text(text, name)
                elif suffix in _TABLES:
                    yield from read_table(text, name, wanted, quoting)
                else:
                    yield from _json_or_text_rows(text, name, suffix)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror or one_line(error)}") from None
    except UnicodeError:
        raise not_utf16(path) from None


def _whole_text(text: TextIO, name: str) -> Row:
    if len(content := text.read(MAX_ROW_LENGTH + 1)) > MAX_ROW_LENGTH:
        raise InvalidRequestError(f"a text may have {MAX_ROW_LENGTH} characters at most; split {name}")
    return _text_row(1, content)


def _json_or_text_rows(text: TextIO, name: str, suffix: str) -> Iterator[Row]:
    head = text.read(_HEAD_LENGTH)
    lines = numbered_lines(text, name, head)
    if suffix not in (".json", ".jsonl", ".ndjson") and not re.match(r'\s*\[?\s*\{\s*"', head):
        return (_text_row(number, line.rstrip("\n")) for number, line in lines if line.strip())
    return json_document(text, name, head) if _is_one_document(head, suffix) else json_lines(lines)


def _text_row(number: int, text: str) -> Row:
    return Row(number, problem=NOT_UTF8) if is_undecoded(text) else Row(number, text)


def _is_one_document(head: str, suffix: str) -> bool:
    """Either kind of JSON is often saved under the other's name."""
    first = head.lstrip().partition("\n")[0].strip()
    if suffix != ".json":
        return first in ("[", "{")
    try:
        return not isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return True


def _parquet_rows(stream: io.BufferedReader, path: Path) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("reading Parquet", "parquet") from None
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(_PARQUET_ROWS, use_threads=False)
        values = (value for batch in batches for value in batch.to_pylist())
        yield from (Row(number, value) for number, value in enumerate(values, start=1))
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"cannot read {path} as Parquet ({one_line(error)})") from None
