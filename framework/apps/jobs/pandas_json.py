"""The layouts of `DataFrame.to_json` that hold a whole table in one object. Values stay as JSON has them."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from framework.apps.jobs.row import Row, usual_name


def with_tables_unfolded(rows: Iterator[Row], wanted: Collection[str]) -> Iterator[Row]:
    head = list(itertools.islice(rows, 2))
    if len(head) == 1 and (records := _records(head[0].value, set(map(usual_name, wanted)))) is not None:
        yield from (Row(number, record) for number, record in enumerate(records, start=1))
    else:
        yield from itertools.chain(head, rows)


def _records(table: Any, wanted: set[str]) -> list[dict[str, Any]] | None:
    if not (isinstance(table, dict) and table):
        return None
    match table:
        case {"schema": {"fields": _}, "data": [*records]} if all(isinstance(each, dict) for each in records):
            return records
        case {"columns": [*names], "data": [*data]} if all(type(x) is list and len(x) == len(names) for x in data):
            return [dict(zip(map(str, names), values, strict=True)) for values in data]
    first = next(iter(table.values()))
    if not all(isinstance(each, dict) and each.keys() == first.keys() for each in table.values()):
        return None
    if wanted & set(map(usual_name, table)):  # the default: by column, then by index
        return [{name: column[index] for name, column in table.items()} for index in first]
    return list(table.values()) if wanted & set(map(usual_name, first)) and "body" not in table else None
