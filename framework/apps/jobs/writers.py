"""A finished job's rows as Parquet, CSV or compressed JSON Lines."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from framework.apps.jobs.arrow_rows import JSON_TEXT
from framework.apps.jobs.arrow_types import ColumnType
from framework.apps.jobs.extras import import_extra
from framework.apps.jobs.output import encoded
from framework.apps.jobs.row import as_json

_ROW_GROUP_ROWS = 1024
_FLOAT32 = ("embedding", "logits")
# A text that starts with the mark gets another, so that taking one off always gives the original.
_FORMULA = re.compile(r"'*+(?:[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"-[0-9]+(?:[.,][0-9]+)?")


@dataclass(frozen=True)
class Results:
    """What is to be written. Each function starts again from the first row."""

    # For each row of the input, up to the last that is done: its own columns and the job's, or None if it is not done.
    rows: Callable[[], Iterator[tuple[Mapping[str, Any], Mapping[str, Any]] | None]]
    batches: Callable[[], Iterator[Any]]  # the input's, as `Source` gives them
    added: Sequence[str]  # the job's columns, in their order
    prefix: str

    def done(self) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
        return filter(None, self.rows())

    def ordered(self, names: Iterable[str]) -> list[str]:
        found = dict.fromkeys(names)
        return [name for name in found if name not in self.added] + [name for name in self.added if name in found]


def write_json_lines(file: BinaryIO, results: Results) -> None:
    for own, added in results.done():
        file.write(encoded(as_json(dict(own)) | dict(added)))


def write_csv(file: BinaryIO, results: Results, delimiter: str) -> None:
    names = results.ordered(name for own, added in results.done() for name in (*own, *added))
    # Excel takes a file with no byte-order mark for the locale's encoding.
    file.write("\ufeff".encode())
    rows = ([_cell(added.get(name, own.get(name))) for name in names] for own, added in results.done())
    for cells in itertools.chain([[_cell(name) for name in names]], rows):
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
        file.write(line.getvalue().encode(errors="backslashreplace"))


def _cell(value: Any) -> Any:
    if isinstance(value := as_json(value), dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def original_text(cell: str) -> str:
    """Undoes what keeps a CSV's cell from running as a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_parquet(file: BinaryIO, results: Results) -> None:
    pyarrow, parquet = import_extra("pyarrow", "writing Parquet"), import_extra("pyarrow.parquet", "writing Parquet")
    batches = results.batches()
    first = next(batches, None)
    typed = pyarrow.schema([]) if first is None else first.schema
    schema = _schema(pyarrow, results, typed)
    batches, rows = itertools.chain([] if first is None else [first], batches), results.rows()
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        while True:
            taken = _take(pyarrow, batches) if typed.names else None
            if not (some := list(itertools.islice(rows, _ROW_GROUP_ROWS if taken is None else taken.num_rows))):
                return
            if taken is not None:
                taken = _kept(pyarrow, taken, [each is not None for each in some])
            done = [{**own, **added} for own, added in filter(None, some)]
            columns = [
                taken[field.name] if taken is not None and field.name in typed.names else _array(pyarrow, field, done)
                for field in schema
            ]
            writer.write_table(pyarrow.Table.from_arrays(columns, schema=schema))


def _take(pyarrow: Any, batches: Iterator[Any]) -> Any:
    """A row group's worth."""
    tables, count = [], 0
    while count < _ROW_GROUP_ROWS and (batch := next(batches, None)) is not None:
        tables.append(batch if isinstance(batch, pyarrow.Table) else pyarrow.Table.from_batches([batch]))
        count += batch.num_rows
    return pyarrow.concat_tables(tables) if tables else None


def _kept(pyarrow: Any, table: Any, is_done: list[bool]) -> Any:
    """By slices, since `filter` does not take every type."""
    if all(is_done):
        return table.slice(0, len(is_done))
    return pyarrow.concat_tables([table.slice(0, 0), *(table.slice(at, 1) for at, each in enumerate(is_done) if each)])


def _schema(pyarrow: Any, results: Results, typed: Any) -> Any:
    known, found = set(typed.names), dict[str, ColumnType]()
    for own, added in results.done():
        for name, value in itertools.chain(own.items(), added.items()):
            if name not in found:
                found[name] = ColumnType()
            if name not in known:
                found[name].add(value)

    def field(name: str) -> Any:
        if name in known:
            return typed.field(name)
        if (kind := found[name].arrow(pyarrow)) is None:
            return pyarrow.field(name, pyarrow.string(), metadata=JSON_TEXT)
        is_float32 = name in results.added and name.removeprefix(results.prefix) in _FLOAT32
        return pyarrow.field(name, _in_float32(pyarrow, kind) if is_float32 else kind)

    return pyarrow.schema(map(field, results.ordered(found)), metadata=typed.metadata)


def _in_float32(pyarrow: Any, kind: Any) -> Any:
    return pyarrow.list_(_in_float32(pyarrow, kind.value_type)) if pyarrow.types.is_list(kind) else pyarrow.float32()


def _array(pyarrow: Any, field: Any, rows: list[dict[str, Any]]) -> Any:
    values = [row.get(field.name) for row in rows]
    if field.metadata == JSON_TEXT:
        values = [None if each is None else encoded(as_json(each))[:-1].decode() for each in values]
    return pyarrow.array(values, field.type)
