"""A pandas index says which row is which, so it travels as a column."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from framework.apps.jobs.extras import import_extra

# Not pandas' own name for it, which many data sets have as a leftover column that is no longer their index.
_UNNAMED = re.compile(r"__index_[0-9]+__")
_STORED = re.compile(r"__index_level_([0-9]+)__")


def index_column(level: int = 0) -> str:
    return f"__index_{level}__"


def is_default_index(labels: Iterable[Any]) -> bool:
    return all(type(label) is int and label == position for position, label in enumerate(labels))


def with_index_restored(frame: Any) -> Any:
    names = [name for name in frame.columns if _UNNAMED.fullmatch(str(name))]
    return frame.set_index(names).rename_axis([None] * len(names)) if names else frame


def with_stored_index(batches: Iterable[Any], rows: int) -> Iterator[Any]:
    """pandas stores evenly spaced labels, such as ids from 1, only in the schema's metadata."""
    start = 0
    for batch in batches:
        metadata = batch.schema.metadata or {}
        match described := json.loads(metadata.get(b"pandas", "null")):
            case {"index_columns": [{"start": int(first), "stop": int(stop), "step": int(step), "name": name}]}:
                labels, column = range(first, stop, step), index_column() if name is None else str(name)
                says_more = name is not None or labels != range(rows)
                # Another length means that rows were added or removed since, and pandas ignores it too.
                if says_more and len(labels) == rows and column not in batch.schema.names:
                    pyarrow = import_extra("pyarrow", "reading Arrow")
                    values = pyarrow.array(labels[start : start + batch.num_rows], pyarrow.int64())
                    changed = {b"pandas": json.dumps(described | {"index_columns": []})}
                    batch = batch.append_column(column, values).replace_schema_metadata(metadata | changed)
            case {"index_columns": [*stored]}:
                names = {name: _STORED.sub(r"__index_\1__", name) for name in stored if isinstance(name, str)}
                text = metadata[b"pandas"].decode()
                for old, new in names.items():
                    text = text.replace(f'"{old}"', f'"{new}"')
                batch = batch.rename_columns([names.get(name, name) for name in batch.schema.names])
                batch = batch.replace_schema_metadata(metadata | {b"pandas": text})
        start += batch.num_rows
        yield batch
