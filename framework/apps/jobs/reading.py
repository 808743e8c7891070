"""The rows of any input file, read one at a time."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, get_args

from framework.apps.jobs.arrow_rows import batch_rows, file_batches, is_arrow, is_parquet
from framework.apps.jobs.compression import open_decompressed, plain_suffix
from framework.apps.jobs.encodings import find_encoding, require_known
from framework.apps.jobs.json_rows import json_document, json_lines
from framework.apps.jobs.pandas_json import with_tables_unfolded
from framework.apps.jobs.row import Row, usual_name
from framework.apps.jobs.table_format import MAX_LINES_ABOVE_HEADER, Quoting
from framework.apps.jobs.table_rows import table_rows
from framework.apps.jobs.text import MAX_ROW_LENGTH, NOT_UTF8, as_text, is_undecoded, not_utf16, numbered_lines
from framework.apps.jobs.workbook_rows import is_workbook, workbook_rows
from framework.contract.errors import InvalidRequestError, one_line, unknown_name
from framework.runtime.fingerprint import file_digest

TABLES = (".csv", ".tsv", ".tab", ".xlsx", ".xls")

_JSON = (".json", ".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_HEAD_LENGTH = 1 << 16


@dataclass
class FileSource:
    path: Path
    quoting: Quoting = "auto"
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.quoting not in get_args(Quoting):
            raise InvalidRequestError(unknown_name("quoting", str(self.quoting), get_args(Quoting)))
        if self.encoding is not None:
            require_known(self.encoding)
        self.name, self.folder = str(self.path), self.path.absolute().parent
        self._knows_encoding = self.encoding is not None

    def rows(self, wanted: Collection[str], *, whole: bool = False) -> Iterator[Row]:
        suffix = plain_suffix(self.path)
        with self.reporting_errors(), open_decompressed(self.path) as stream:
            if is_parquet(stream, suffix) or is_arrow(stream, suffix):
                yield from batch_rows(file_batches(stream, self.path), self.name)
            elif is_workbook(stream) and not whole:
                yield from workbook_rows(stream, self.name, wanted, self.sheet)
            else:
                with self._as_text(stream) as text:
                    if whole:
                        yield whole_text(text, self.name)
                    elif suffix in TABLES or (suffix not in _JSON and _is_table(text, wanted)):
                        yield from table_rows(text, self.name, wanted, self.quoting)
                    else:
                        yield from with_tables_unfolded(json_or_text_rows(text, self.name, suffix), wanted)

    def batches(self) -> Iterator[Any]:
        with self.reporting_errors(), open_decompressed(self.path) as stream:
            if is_parquet(stream, suffix := plain_suffix(self.path)) or is_arrow(stream, suffix):
                yield from file_batches(stream, self.path)

    def digest(self) -> str:
        return file_digest(self.path)

    def stamp(self) -> object:
        with contextlib.suppress(FileNotFoundError):
            status = self.path.stat()
            return status.st_size, status.st_mtime_ns
        return None

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidRequestError(f"cannot read {self.path}: {error.strerror or one_line(error)}") from None
        except UnicodeError:
            if self.encoding is None:
                raise not_utf16(self.path) from None
            raise InvalidRequestError(f"{self.path} is not {self.encoding} text; name another --encoding") from None

    def _as_text(self, stream: io.BufferedReader) -> TextIO:
        if not self._knows_encoding:
            self.encoding, self._knows_encoding = find_encoding(stream, self.name), True
            stream.seek(0)
        return as_text(stream, self.name, self.encoding)


def read_rows(path: Path, wanted: Collection[str] = (), *, quoting: Quoting = "auto") -> Iterator[Row]:
    return FileSource(path, quoting).rows(wanted)


def _is_table(text: TextIO, wanted: Collection[str]) -> bool:
    """Excel saves a table with tabs as `.txt`. A file of texts has only the column `text`."""
    head, names = text.read(_HEAD_LENGTH), set(map(usual_name, wanted))
    text.seek(0)
    lines = (line.split("\t") for line in itertools.islice(head.split("\n"), MAX_LINES_ABOVE_HEADER + 1))
    needs_column = not names & {"text", "prompt_token_ids"}
    cells = (cell.strip('" ') for line in lines if len(line) > 1 or needs_column for cell in line)
    return not _STARTS_AS_JSON.match(head) and any(usual_name(cell) in names for cell in cells)


def whole_text(text: TextIO, name: str) -> Row:
    if len(content := text.read(MAX_ROW_LENGTH + 1)) > MAX_ROW_LENGTH:
        raise InvalidRequestError(f"a text may have {MAX_ROW_LENGTH} characters at most; split {name}")
    return _text_row(1, content)


def json_or_text_rows(text: TextIO, name: str, suffix: str) -> Iterator[Row]:
    head = text.read(_HEAD_LENGTH)
    lines = numbered_lines(text, name, head)
    if suffix not in _JSON and not _STARTS_AS_JSON.match(head):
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
