"""CSV and TSV as format 1 read them. Its jobs' rows are numbered by this reading, so it must not change."""

import collections
import csv
import itertools
from collections.abc import Collection, Iterator

from framework.apps.jobs.row import Row, listed, usual_name
from framework.apps.jobs.text import MAX_ROW_LENGTH, NOT_UTF8, is_undecoded
from framework.contract.errors import InvalidRequestError

MAX_LINES_ABOVE_HEADER = 50

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


def table_rows(lines: Iterator[tuple[int, str]], name: str, wanted: Collection[str]) -> Iterator[Row]:
    top = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for _, line in top):
        return
    at, delimiter, header = _find_header([line for _, line in top], name, wanted)
    if is_undecoded(top[at][1]):
        raise InvalidRequestError(f"{name}, line {at + 1}: {NOT_UTF8}")
    for column, count in collections.Counter(filter(None, header)).items():
        if count > 1:
            raise InvalidRequestError(f"{name}, line {at + 1}: there are {count} columns named {column!r}; rename one")
    # With one column, nothing tells which delimiter the writer would have quoted.
    delimiter = delimiter if len(header) > 1 else _NO_DELIMITER
    spaced = top[at][1].count(delimiter + " ") == len(header) - 1 > 0  # typed as "a, b, c"
    for number, cells in _records(itertools.chain(top[at + 1 :], lines), delimiter, spaced):
        if isinstance(cells, str):
            yield Row(number, problem=cells)
        elif any(cell.strip() for cell in cells) and (len(header) == 1 or cells != header):  # joined files repeat it
            yield _row(number, header, cells)


def _find_header(lines: list[str], name: str, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    names = set(map(usual_name, wanted))
    readings = [(at, delimiter, _names(line, delimiter)) for at, line in enumerate(lines) for delimiter in _DELIMITERS]
    matches = [reading for reading in readings if names & set(map(usual_name, reading[2]))]
    if not matches:
        widest = max(readings[: 5 * len(_DELIMITERS)], key=lambda reading: (len(reading[2]) > 1, -reading[0]))
        raise InvalidRequestError(
            f"{name} has no header with the column {' or '.join(map(repr, wanted))} (line {widest[0] + 1} has "
            f"{listed(widest[2])}); name the column with --field"
        )
    # A title may be a column's name too, but it fills one cell.
    best = max(matches, key=lambda reading: (sum(map(bool, reading[2])) > 1, -reading[0], len(reading[2])))
    first = max(matches, key=lambda reading: (-reading[0], len(reading[2])))
    return first if len(first[2]) == 1 and not _heads_a_table(lines, first[0], *best) else best


def _heads_a_table(lines: list[str], title: int, at: int, delimiter: str, header: list[str]) -> bool:
    """Or else it is a text in a file of one column, which happens to hold that column's name."""
    is_quoted = sum(line.count('"') for line in lines[title:at]) % 2
    below = csv.reader([line[:2000] for line in lines[at + 1 :] if line.strip()], delimiter=delimiter)
    fits = [1 < len(cells) <= len(header) for cells in below]
    return not is_quoted and 2 * sum(fits) > len(fits)


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _records(lines: Iterator[tuple[int, str]], delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's cells, or its problem. A stray quote costs one line, and those that it swallowed are read again."""
    again: collections.deque[tuple[int, str]] = collections.deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        usual_limit = csv.field_size_limit(MAX_ROW_LENGTH)  # it belongs to the process, so it is put back
        try:
            cells: list[str] | str = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True))
        except StopIteration:
            return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            cells = 'a quoted cell is not closed, or text follows its quote; write a quote inside one as ""'
            if delimiter in ("\t", _NO_DELIMITER):  # such files are often written with no quoting at all
                cells = taken[0][1].rstrip("\n").split(delimiter)
        finally:
            csv.field_size_limit(usual_limit)
        yield taken[0][0], cells


def _row(number: int, header: list[str], cells: list[str]) -> Row:
    if any(map(is_undecoded, cells)):
        return Row(number, problem=NOT_UTF8)
    if any(cell.strip() for cell in cells[len(header) :]):
        problem = f"the row has {len(cells)} cells and the header {len(header)}; quote a cell that holds the delimiter"
        return Row(number, problem=problem)
    pairs = enumerate(itertools.zip_longest(header, cells[: len(header)], fillvalue=""), start=1)
    return Row(number, {column or f"column {at}": cell for at, (column, cell) in pairs if column or cell})
