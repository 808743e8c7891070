"""One Arrow type for a column of Python values, found a value at a time. pyarrow's own would turn True into 1.0."""

import datetime
import decimal
from typing import Any

_MAX_FIELDS = 256  # more are data, not a record's names
_MAX_DEPTH = 20
_EXACT_IN_FLOAT = 1 << 53


class ColumnType:
    def __init__(self) -> None:
        self._kinds: set[object] = set()
        self._items: ColumnType | None = None
        self._fields: dict[str, ColumnType] = {}

    def add(self, value: Any, depth: int = 0) -> None:
        if value is None or "other" in self._kinds:
            return
        self._kinds.add(_kind(value) if depth < _MAX_DEPTH else "other")
        if isinstance(value, list):
            self._items = self._items or ColumnType()
            for each in value[:1] if set(map(type, value)) == {float} else value:
                self._items.add(each, depth + 1)
        elif isinstance(value, dict):
            for name, each in value.items():
                if name not in self._fields:
                    self._fields[name] = ColumnType()
                    if len(self._fields) > _MAX_FIELDS or _kind(name) == "other":
                        self._kinds.add("other")
                        return
                self._fields[name].add(each, depth + 1)

    def arrow(self, pyarrow: Any) -> Any:
        """None where no type holds every value exactly."""
        kinds = self._kinds
        if kinds == {list} and self._items:
            return None if (item := self._items.arrow(pyarrow)) is None else pyarrow.list_(item)
        if kinds == {dict}:
            fields = {name: each.arrow(pyarrow) for name, each in self._fields.items()}
            return pyarrow.struct(fields) if fields and all(each is not None for each in fields.values()) else None
        if kinds and all(isinstance(kind, tuple) for kind in kinds):
            scale = max(kind[0] for kind in kinds if isinstance(kind, tuple))
            return pyarrow.decimal128(38, scale)
        choices: list[tuple[set[object], Any]] = [
            (set(), pyarrow.null()),
            ({str}, pyarrow.string()),
            ({bool}, pyarrow.bool_()),
            ({bytes}, pyarrow.binary()),
            ({int, "long"}, pyarrow.int64()),
            ({int, float}, pyarrow.float64()),
            ({datetime.date}, pyarrow.date32()),
            ({datetime.time}, pyarrow.time64("us")),
            ({datetime.timedelta}, pyarrow.duration("us")),
            ({datetime.datetime}, pyarrow.timestamp("us")),
            ({"zoned"}, pyarrow.timestamp("us", "UTC")),
        ]
        return next((arrow for held, arrow in choices if kinds <= held), None)


def _kind(value: Any) -> object:
    kind = type(value)
    if kind is int and abs(value) > _EXACT_IN_FLOAT:
        return "long" if abs(value) < 1 << 63 else "other"
    if kind is str and not value.isascii():
        try:
            value.encode()
        except UnicodeError:  # half of a surrogate pair
            return "other"
    if isinstance(value, datetime.datetime) and not getattr(value, "nanosecond", 0):
        return "zoned" if value.tzinfo else datetime.datetime
    if kind is decimal.Decimal and value.is_finite() and value.adjusted() < 20 and value.as_tuple().exponent >= -18:
        return (max(0, -value.as_tuple().exponent),)  # its scale
    return kind
