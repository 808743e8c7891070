"""Rows from an Excel workbook, read by openpyxl."""

import collections
import contextlib
import io
import itertools
import warnings
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

from framework.apps.jobs.extras import import_extra
from framework.apps.jobs.row import Row, listed, usual_name
from framework.apps.jobs.table_format import MAX_LINES_ABOVE_HEADER
from framework.contract.errors import InferError, InvalidRequestError, one_line, unknown_name

MAX_UNPACKED_BYTES = 1 << 30  # openpyxl holds all of a workbook's texts

_ERRORS = ("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!")


def is_workbook(stream: io.BufferedReader) -> bool:
    return stream.peek(4).startswith(b"PK\x03\x04")


def workbook_rows(stream: io.BufferedReader, name: str, wanted: Collection[str], sheet: str | None) -> Iterator[Row]:
    try:
        with contextlib.closing(_opened(stream, name)) as book:
            chosen, line, header = _find_table(book, name, wanted, sheet)
            prompts = [key for key in header if key and usual_name(key) in map(usual_name, wanted)]
            for number, cells in itertools.islice(enumerate(_cells(chosen), start=1), line, None):
                if _filled(cells) and _names(cells) != header:
                    pairs = enumerate(itertools.zip_longest(header, cells), start=1)
                    values = {key or f"column {at}": cell for at, (key, cell) in pairs if key or cell is not None}
                    failed = {key: None for key in prompts if values[key] in _ERRORS}  # they are no prompts
                    yield Row(number, values | failed, is_untyped=True)
    except InferError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML parsers raise
        raise InvalidRequestError(f"cannot read {name} as an xlsx workbook ({one_line(error)})") from None


def _opened(stream: io.BufferedReader, name: str) -> Any:
    with zipfile.ZipFile(stream) as archive:
        if "[Content_Types].xml" not in archive.namelist():
            raise InvalidRequestError(f"{name} is a zip file, and no xlsx workbook; unpack it, or save it as xlsx")
        if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InvalidRequestError(f"{name} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB; save it as CSV")
    openpyxl = import_extra("openpyxl", "reading a workbook")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles, which are not used
        return openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)


def _cells(sheet: Any) -> Iterator[list[Any]]:
    """A formula gives the value that was saved with it."""
    unescape = import_extra("openpyxl.utils.escape", "reading a workbook").unescape

    def value(cell: Any) -> Any:
        return unescape(cell.value).replace("\r\n", "\n") if isinstance(cell.value, str) else cell.value

    sheet.reset_dimensions()  # some programs record a wrong size, and rows past it would be lost
    return ([value(cell) for cell in row] for row in sheet.iter_rows())


def _find_table(book: Any, name: str, wanted: Collection[str], title: str | None) -> tuple[Any, int, list[str]]:
    """The sheet, the number of its header's row, and the header."""
    if title is not None and title not in book.sheetnames:
        raise InvalidRequestError(f"{name}: {unknown_name('sheet', title, book.sheetnames)}")
    sheets = [each for each in book.worksheets if each.title == title or (not title and each.sheet_state == "visible")]
    tops = [(each, [*itertools.islice(_cells(each), MAX_LINES_ABOVE_HEADER + 1)]) for each in sheets]
    found = [(sheet, top, at) for sheet, top in tops if (at := _header_index(top, wanted)) is not None]
    if not found:
        first = max((cells for _, top in tops[:1] for cells in top[:5]), key=_filled, default=[])
        raise InvalidRequestError(
            f"{name} has no header with the column {' or '.join(map(repr, wanted))} (it starts with "
            f"{listed(_names(first))}); name the column with --field"
        )
    if len(found) > 1:
        titles = listed(each[0].title for each in found)
        raise InvalidRequestError(f"{name}: the sheets {titles} each have the column; choose one with --sheet")
    sheet, top, at = found[0]
    header, where = _names(top[at]), f"{name}, row {at + 1}"
    if at and _filled(top[at - 1]) > max(1, _filled(top[at]) // 2):
        raise InvalidRequestError(
            f"{where}: this names the column, but the row above it reads as data; give the sheet a header, or leave "
            "an empty row between a title and the header"
        )
    for column, count in collections.Counter(filter(None, header)).items():
        if count > 1:
            raise InvalidRequestError(f"{where}: there are {count} columns named {column!r}; rename one")
    return sheet, at + 1, header


def _header_index(top: list[list[Any]], wanted: Collection[str]) -> int | None:
    """A title may be a column's name too, but it fills one cell."""
    names = set(map(usual_name, wanted))
    found = [at for at, cells in enumerate(top) if names & set(map(usual_name, _names(cells)))]
    return next((at for at in found if _filled(top[at]) > 1), found[0] if found else None)


def _names(cells: list[Any]) -> list[str]:
    names = ["" if cell is None else str(cell).strip() for cell in cells]
    return names[: max((at for at, name in enumerate(names, start=1) if name), default=0)]


def _filled(cells: list[Any]) -> int:
    return sum(map(bool, _names(cells)))
