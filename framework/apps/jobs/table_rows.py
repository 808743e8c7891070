"""Rows from CSV and TSV. A file is checked whole first, since past a stray quote no row can be trusted."""

import itertools
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TextIO

from framework.apps.jobs.row import Row
from framework.apps.jobs.table_format import MAX_LINES_ABOVE_HEADER, BadQuoteError, Quoting, TableFormat, find_format
from framework.apps.jobs.text import NOT_UTF8, bounded_lines, is_undecoded
from framework.contract.errors import InvalidRequestError

_TOP_LINE_LENGTH = 1 << 20


def table_rows(text: TextIO, name: str, wanted: Collection[str], quoting: Quoting = "auto") -> Iterator[Row]:
    top = [line[:_TOP_LINE_LENGTH] for line in itertools.islice(bounded_lines(text, name), MAX_LINES_ABOVE_HEADER + 1)]
    if not any(line.strip() for line in bounded_lines(text, name)):
        return
    table = find_format(top, name, wanted)
    table = table.unquoted() if quoting == "none" else table
    try:
        width = _checked_width(table, text, doubts_quotes=quoting == "auto")
    except BadQuoteError:
        if quoting != "auto" or not _has_no_quoting(table := table.unquoted(), text):
            raise
        width = len(table.header)
    for line, cells in _filled_records(table, text):
        yield _row(line, table, cells, width)


def _filled_records(table: TableFormat, text: TextIO) -> Iterator[tuple[int, list[str]]]:
    for line, cells in table.records(bounded_lines(text, table.name)):
        if table.fenced and cells == ["```"]:
            continue
        if len(table.header) == 1:
            if cells == [""] or any(map(str.strip, cells)):  # a writer quotes an empty cell so that its row stays
                yield line, cells
        # Files that were joined repeat their header, and its byte-order mark.
        elif any(map(str.strip, cells)) and [cells[0].strip('\ufeff" '), *map(str.strip, cells[1:])] != table.header:
            yield line, cells


def _checked_width(table: TableFormat, text: TextIO, doubts_quotes: bool) -> int:
    """The most cells that a row may have: more than the header only where every row ends in a delimiter."""
    narrowest = sys.maxsize
    is_list = doubts_quotes and len(table.header) == 1 and _is_typed_list(table, text)
    for line, cells in _filled_records(table, text):
        narrowest = min(narrowest, len(cells))
        if doubts_quotes and any("\n" in cell for cell in cells) and (is_list or table.swallows_rows(cells)):
            last = line + sum(cell.count("\n") for cell in cells)
            raise InvalidRequestError(
                f"{table.name}, lines {line} to {last}: these read both as one row with a quoted cell and as rows with "
                "stray quotes; pass --quoting csv for one row, or --quoting none if quotes are plain text in this file"
            )
    return max(narrowest, len(table.header))


def _is_typed_list(table: TableFormat, text: TextIO) -> bool:
    """Whether a line has a comma outside quotes, which a CSV writer would not leave in a table of one column."""
    with_commas = replace(table, delimiter=",", header=[*table.header, ""])
    return any(len(cells) > 1 for _, cells in with_commas.records(bounded_lines(text, table.name)))


def _has_no_quoting(table: TableFormat, text: TextIO) -> bool:
    """TSV and lists of texts are often written so: every line is a whole row, and no cell closes a quote."""

    def closes_quote(cell: str) -> bool:
        return cell.endswith('"') and (cell.startswith('"') or cell.count('"') % 2 == 1)

    records = _filled_records(table, text)
    is_plain = table.delimiter == "\t" or len(table.header) == 1
    return is_plain and all(
        len(cells) == len(table.header) and not any(map(closes_quote, cells)) for _, cells in records
    )


def _row(line: int, table: TableFormat, cells: list[str], width: int) -> Row:
    header = table.header
    if any(map(is_undecoded, cells)):
        return Row(line, problem=NOT_UTF8)
    named = max(at for at, column in enumerate(header, start=1) if column)
    spills = any(cell.strip() and (at >= len(header) or cell[0] == " ") for at, cell in enumerate(cells[named:], named))
    if len(cells) > width or spills:
        problem = f"the row has {len(cells)} cells and the header {named}; quote a cell that holds the delimiter"
        return Row(line, problem=problem)
    pairs = enumerate(itertools.zip_longest(header, cells[: len(header)], fillvalue=""), start=1)
    values = {column or f"column {at}": cell for at, (column, cell) in pairs if column or cell}
    return Row(line, values, is_untyped=True, has_decimal_point=table.delimiter == ",")
