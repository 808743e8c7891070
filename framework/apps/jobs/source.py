"""Where a job's rows come from: a file, or a table in memory."""

import hashlib
import io
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from framework.apps.jobs.arrow_rows import BATCH_ROWS, batch_rows, sliced
from framework.apps.jobs.extras import import_extra
from framework.apps.jobs.pandas_index import index_column, is_default_index, with_stored_index
from framework.apps.jobs.reading import FileSource
from framework.apps.jobs.row import MAX_DEPTH, Row, as_json, listed
from framework.apps.jobs.table_format import Quoting
from framework.contract.errors import InvalidRequestError, one_line


class Source(Protocol):
    name: str
    folder: Path  # where relative image paths start

    def rows(self, wanted: Collection[str], *, whole: bool = False) -> Iterator[Row]:
        """`wanted` are the columns by which a table's header is known. With `whole`, a file is one text."""

    def batches(self) -> Iterator[Any]:
        """The same rows in Arrow, if the source has types of its own. A column that has none is left out."""

    def digest(self) -> str: ...

    def stamp(self) -> object:
        """Is cheap to take, and changes when the rows do."""


class TableSource:
    """It is known by its content, so a frame that is made again, in any library, resumes the job."""

    def __init__(
        self,
        rows: Callable[[], Iterator[Row]],
        batches: Callable[[], Iterator[Any]] = lambda: iter(()),
        path: Path | None = None,
    ) -> None:
        self._rows, self.batches = rows, batches
        self.name, self.folder = (str(path), path.absolute()) if path else ("the input", Path.cwd())

    def rows(self, wanted: Collection[str], *, whole: bool = False) -> Iterator[Row]:
        return self._rows()

    def digest(self) -> str:
        total = hashlib.sha256()
        for row in self._rows():
            total.update(json.dumps([row.problem, as_json(row.value)]).encode())
        return "sha256:" + total.hexdigest()

    def stamp(self) -> object:
        return None


def open_source(given: Any, quoting: Quoting = "auto", encoding: str | None = None, sheet: str | None = None) -> Source:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if os.path.isfile(path / "state.json") or os.path.isfile(path / "dataset_dict.json"):  # noqa: PTH113
            return _dataset_source(_saved_dataset(path), path)
        return FileSource(path, quoting, encoding, sheet)
    if _is(given, "pandas", "Series") or _is(given, "polars", "Series"):
        given = given.to_frame(given.name or "text")
    if _is(given, "pandas", "DataFrame"):
        return _pandas_source(given)
    if _is(given, "datasets", "Dataset") or _is(given, "datasets", "DatasetDict"):
        return _dataset_source(given)
    if _is(given, "polars", "DataFrame"):
        import_extra("pyarrow", "reading a polars frame")
        return _arrow_source(given.to_arrow())
    if _is(given, "pyarrow", "Table") or _is(given, "pyarrow", "RecordBatch"):
        return _arrow_source(given)
    if isinstance(given, Sequence) and not isinstance(given, bytes | bytearray):
        rows = [_row(number, value) for number, value in enumerate(given, start=1)]
        return TableSource(lambda: iter(rows))
    raise InvalidRequestError(
        "the input is a path, a pandas or polars frame, a datasets.Dataset, an Arrow table or a list of rows, not "
        f"{type(given).__name__}; a job reads it more than once, so collect a lazy or streamed one first"
    )


def _is(value: object, module: str, name: str) -> bool:
    """Imports nothing: whoever holds such a value has imported its library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _arrow_source(table: Any) -> TableSource:
    def batches() -> Iterator[Any]:
        return with_stored_index(sliced(table), table.num_rows)

    return TableSource(lambda: batch_rows(batches(), "the input"), batches)


def _saved_dataset(path: Path) -> Any:
    datasets = import_extra("datasets", "reading a saved data set")
    try:
        return datasets.load_from_disk(str(path.absolute()))
    except Exception as error:  # it has no error of its own
        raise InvalidRequestError(f"cannot read {path} as a saved data set ({one_line(error)})") from None


def _dataset_source(dataset: Any, path: Path | None = None) -> TableSource:
    if isinstance(dataset, dict):
        raise InvalidRequestError(f"{path or 'the input'} holds the splits {listed(dataset)}; give one of them")
    if dataset.format["type"] == "custom":
        raise InvalidRequestError("the data set has a transform, which a job would not apply; use map instead")

    def batches() -> Iterator[Any]:
        yield from dataset.with_format("arrow").iter(BATCH_ROWS)

    return TableSource(lambda: batch_rows(batches(), str(path or "the input")), batches, path)


def _pandas_source(frame: Any) -> TableSource:
    """Rows do not pass through Arrow, which would give each dict in a column the keys of all the others."""
    if not is_default_index(frame.index):
        frame = frame.rename_axis([index_column(at) if x is None else x for at, x in enumerate(frame.index.names)])
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = (frame.reset_index(named) if named else frame).reset_index(drop=True).copy()
    frame.columns = names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise InvalidRequestError(f"the input has several columns named {max(names, key=names.count)!r}; rename one")

    def rows() -> Iterator[Row]:
        for number, values in enumerate(frame.itertuples(index=False, name=None), start=1):
            yield _row(number, dict(zip(names, values, strict=True)))

    def batches() -> Iterator[Any]:
        pyarrow = import_extra("pyarrow", "writing Parquet")
        typed = [name for name in names if _has_arrow_type(pyarrow, frame[name])]
        return sliced(pyarrow.Table.from_pandas(frame[typed], preserve_index=False))

    return TableSource(rows, batches)


def _has_arrow_type(pyarrow: Any, column: Any) -> bool:
    if column.dtype == object and not _is(next(iter(column.dropna()), None), "numpy", "ndarray"):
        return False  # pyarrow would turn True beside 1.5 into 1.0
    try:
        pyarrow.array(column, from_pandas=True)
    except (pyarrow.ArrowException, ValueError, TypeError):
        return False
    return True


def _row(number: int, value: Any) -> Row:
    try:
        plain = _plain(value, 0)
    except InvalidRequestError as error:
        return Row(number, problem=str(error))
    if not isinstance(plain, dict | list | str):
        return Row(number, problem=f"a row is a dict, a text or a list of messages, not {value!r:.40}")
    return Row(number, plain)


def _plain(value: Any, depth: int) -> Any:
    """A copy in Python's own types, so that the caller's later changes do not reach the job."""
    if value is None or type(value) in (str, int, bool):
        return value
    if depth > MAX_DEPTH:
        raise InvalidRequestError(f"the row is too deep: the limit is {MAX_DEPTH} levels")
    if isinstance(value, float):
        return None if value != value else float(value)
    if isinstance(value, BaseModel):
        value = {name: each for name, each in value if name in value.model_fields_set}
    if isinstance(value, Mapping):
        return {str(name): _plain(each, depth + 1) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, depth + 1) for each in value]
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if _is(value, "PIL.Image", "Image"):
        value.save(file := io.BytesIO(), "TIFF" if value.mode in ("CMYK", "F", "I", "YCbCr") else "PNG")
        return {"bytes": file.getvalue(), "path": None}  # as the datasets library stores one
    return _plain(value.tolist(), depth + 1) if hasattr(value, "tolist") else value
