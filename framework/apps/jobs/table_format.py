"""How a CSV or TSV file is laid out: its delimiter, its header and its quoting. `csv` does all the parsing."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

from framework.apps.jobs.row import listed, usual_name
from framework.apps.jobs.text import MAX_ROW_LENGTH, NOT_UTF8, is_undecoded
from framework.contract.errors import InvalidRequestError

Quoting: TypeAlias = Literal["auto", "csv", "none"]

MAX_LINES_ABOVE_HEADER = 50

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d+)?\s*")


class BadQuoteError(InvalidRequestError):
    """The file cannot be read by CSV's rules of quoting."""


@dataclass(frozen=True)
class TableFormat:
    name: str  # the file's
    header: list[str]
    header_line: int  # where it starts, counted from 1
    header_end: int  # its last line
    delimiter: str
    spaced: bool  # typed as "a, b, c"
    quoted: bool = True
    fenced: bool = False  # copied from Markdown, with its ``` lines

    def unquoted(self) -> Self:
        return replace(self, quoted=False)

    def records(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """The cells of each record below the header, with the line where it starts. `lines` is the whole file."""
        reader = csv.reader(
            itertools.islice(lines, self.header_end, None),
            delimiter=self.delimiter,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            line = self.header_end + reader.line_num + 1
            usual_limit = csv.field_size_limit(MAX_ROW_LENGTH)  # it belongs to the process, so it is put back
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                raise BadQuoteError(
                    f"{self.name}, line {line}: a quoted cell is not closed, or text follows its quote; write a quote "
                    'inside a cell as "", or pass --quoting none if quotes are plain text in this file'
                ) from None
            finally:
                csv.field_size_limit(usual_limit)
            yield line, [self.delimiter.join(cells)] if len(self.header) == 1 and cells else cells

    def swallows_rows(self, cells: list[str]) -> bool:
        """Whether a record of several lines reads as well as several rows, between two stray quotes."""
        if len(self.header) == 1 or any('"' in cell for cell in cells):  # a doubled quote is a CSV writer's work
            return False
        # In prose a comma is followed by a space, and between cells it is not.
        is_prose = self.delimiter != "\t" and not self.spaced
        between = re.compile(re.escape(self.delimiter) + "(?! )" * is_prose)
        first, *others = (between.split(line) for line in self.delimiter.join(cells).split("\n"))
        numbers = [at for at, cell in enumerate(first) if _NUMBER.fullmatch(cell)]

        def is_row(line: list[str]) -> bool:
            fits = len(line) == len(first) == len(self.header)
            return (
                fits and bool(line[0].strip()) == bool(first[0].strip()) and all(_is_number(line[at]) for at in numbers)
            )

        fits = [is_row(line) for line in others if any(line)]
        return bool(fits) and is_row(others[-1]) and 2 * sum(fits) >= len(fits)


def _is_number(cell: str) -> bool:
    return not cell or _NUMBER.fullmatch(cell) is not None


def find_format(top: list[str], name: str, wanted: Collection[str]) -> TableFormat:
    """From a file's first lines. The header is the first record that names a wanted column."""
    names = set(map(usual_name, wanted))
    readings = [reading for delimiter in _DELIMITERS for reading in _readings(top, name, delimiter)]
    # Of two readings of one line, the one with more cells has the right delimiter.
    readings.sort(key=lambda each: (each.header_line, -len(each.header)))
    headers = [each for each in readings if names & set(map(usual_name, each.header))]
    if not headers:
        shown = next((each for each in readings if len(each.header) > 1 and each.header_line <= 5), readings[0])
        raise InvalidRequestError(
            f"{name} has no header with the column {' or '.join(map(repr, wanted))} (line {shown.header_line} has "
            f"{listed(shown.header)}); name the column with --field"
        )
    found = headers[0]
    if _filled(found.header) == 1 and (table := _table_below(top, found, headers)):
        found = table
    _require_no_rows_above(top, found)
    found = replace(found, fenced=found.header_line > 1 and top[found.header_line - 2].startswith("```"))
    where = f"{name}, line {found.header_line}"
    if any(map(is_undecoded, found.header)):
        raise InvalidRequestError(f"{where}: {NOT_UTF8}")
    for column, count in collections.Counter(filter(None, found.header)).items():
        if count > 1:
            raise InvalidRequestError(f"{where}: there are {count} columns named {column!r}; rename one")
    # With one column, nothing tells which delimiter the writer would have quoted.
    return found if len(found.header) > 1 else replace(found, delimiter=_NO_DELIMITER)


def _readings(top: list[str], name: str, delimiter: str) -> Iterator[TableFormat]:
    """Each record, taken as the header."""
    reader, end = csv.reader(top, delimiter=delimiter, skipinitialspace=True), 0
    with contextlib.suppress(csv.Error):  # a cell of 128 Ki characters is no column's name
        for cells in reader:
            start, end = end, reader.line_num
            spaced = len(cells) > 1 and _is_spaced(top[start:end], delimiter)
            yield TableFormat(name, [cell.strip() for cell in cells], start + 1, end, delimiter, spaced)
    if not end:
        yield TableFormat(name, [], 1, 1, delimiter, spaced=False)


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    return all(cell.startswith(" ") for cell in next(csv.reader(lines, delimiter=delimiter))[1:])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _table_below(top: list[str], title: TableFormat, headers: list[TableFormat]) -> TableFormat | None:
    """A line of one word is a title if a table follows it, and otherwise heads a file of one column."""
    starts = {each.header_line for each in _readings(top, title.name, _NO_DELIMITER)}  # not those inside a quoted cell
    table = next((each for each in headers if _filled(each.header) > 1 and each.header_line in starts), None)
    if table is None:
        return None
    below = [each for each in _readings(top, title.name, table.delimiter) if each.header_line > table.header_end]
    widths = [len(each.header) for each in below[: MAX_LINES_ABOVE_HEADER // 2] if _filled(each.header)]
    if not widths or 2 * widths.count(len(table.header)) <= len(widths):
        return None
    if len(title.header) == 1 and top[table.header_line - 2].strip():
        raise InvalidRequestError(
            f"{title.name}: line {title.header_line} and line {table.header_line} could each be the header; delete the "
            "first if it is a title, or put the second in quotes if it is a row"
        )
    return table


def _require_no_rows_above(top: list[str], found: TableFormat) -> None:
    """Or a file with no header would lose every row above a cell that happens to hold the column's name."""
    above = [each.header for each in _readings(top[: found.header_line - 1], found.name, found.delimiter)]
    width, last = len(found.header), above[-1] if above else []
    if width > 1:
        is_row = len(last) == width and _filled(last) > max(1, _filled(found.header) // 2)
    else:
        is_row = len(above) > 1 and bool(_filled(last)) and bool(_filled(above[-2]))
    if is_row:
        raise InvalidRequestError(
            f"{found.name}, line {found.header_line}: this names the column, but the line above it reads as a row; "
            "give the file a header, or leave an empty line between a title and the header"
        )
