"""One row of an input file, and its columns under the names that people give them."""

import base64
import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from framework.contract.errors import InvalidRequestError

MAX_DEPTH = 100


class AmbiguousRowError(InvalidRequestError):
    """A row can be read in two ways, and so may every other: the job is refused."""


@functools.lru_cache(maxsize=1024)
def usual_name(name: str) -> str:
    """`Max Tokens`, `maxTokens` and `max-tokens` are all `max_tokens`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", name.strip()).casefold()


def usual_names(names: Iterable[str]) -> list[str]:
    return sorted(map(usual_name, [names] if isinstance(names, str) else names))


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.40}" for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "no columns"


@dataclass(frozen=True)
class Row:
    line: int  # where it starts; in Parquet, its number
    value: Any = None
    problem: str | None = None  # why it could not be read
    is_untyped: bool = False  # a table's row, whose cells hold even lists as text
    has_decimal_point: bool = False  # its table has commas between cells, as no locale with a decimal comma does

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        if isinstance(self.value, dict):
            return self.value
        return {} if self.value is None else {"messages" if isinstance(self.value, list) else "text": self.value}

    def checked(self) -> "Row":
        if self.problem is not None:
            raise InvalidRequestError(self.problem)
        return self

    def column_named(self, name: str) -> str | None:
        """The column of just that name, or else the one that differs only in how it is spelled."""
        if name in self.columns:
            return name
        found = [column for column in self.columns if usual_name(column) == usual_name(name)]
        if len(found) > 1:
            raise InvalidRequestError(f"the columns {listed(found)} could each be {name!r}; rename one")
        return found[0] if found else None

    def get(self, name: str) -> Any:
        return None if (column := self.column_named(name)) is None else self.columns[column]

    def require(self, name: str) -> Any:
        if self.column_named(name) is None:
            raise InvalidRequestError(f"there is no column {name!r} (the row has {listed(self.columns)})")
        if is_null(value := self.get(name)):
            raise InvalidRequestError(f"the column {name!r} has no value")
        return value


def is_null(value: object) -> bool:
    """pandas writes NaN for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_json(value: Any, depth: int = 0) -> Any:
    """What strict JSON can hold of a value: bytes as base64, dates and decimals as text, NaN and infinity as null."""
    if value is None or isinstance(value, str | int):
        return value
    if depth > MAX_DEPTH:
        raise InvalidRequestError(f"the JSON is too deep: the limit is {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return {str(name): as_json(each, depth + 1) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each, depth + 1) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
