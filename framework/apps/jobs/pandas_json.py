"""The layouts of `DataFrame.to_json` that hold a whole table in one object. Values stay as JSON has them."""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from framework.apps.jobs.pandas_index import index_column, is_default_index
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
            records = [dict(zip(map(str, names), values, strict=True)) for values in data]
            return _labelled(records, table["index"]) if isinstance(table.get("index"), list) else records
    first = next(iter(table.values()))
    if not all(isinstance(each, dict) and each.keys() == first.keys() for each in table.values()):
        return None
    if wanted & set(map(usual_name, table)):  # the default: by column, then by index
        return _labelled([{name: column[index] for name, column in table.items()} for index in first], _labels(first))
    if wanted & set(map(usual_name, first)) and "body" not in table:
        return _labelled(list(table.values()), _labels(table))
    return None


def _labels(keys: Collection[str]) -> list[Any]:
    """JSON's keys are text, also where the index had numbers."""
    return list(map(int, keys)) if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", key) for key in keys) else list(keys)


def _labelled(records: list[dict[str, Any]], labels: list[Any]) -> list[dict[str, Any]]:
    if is_default_index(labels) or len(labels) != len(records):
        return records
    return [{index_column(): label} | record for label, record in zip(labels, records, strict=True)]
