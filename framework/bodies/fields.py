"""A JSON body, taken apart field by field so that none is ignored."""

import difflib
import functools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from framework.contract.errors import InvalidRequestError, UnsupportedError

_MAX_NESTING = 200  # the parser's own limit
_adapter = functools.cache(TypeAdapter)
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel = 60, 3


def parse_json(text: bytes | bytearray, what: str) -> Any:
    try:
        return pydantic_core.from_json(text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        problem = f"it nests more than {_MAX_NESTING} levels deep" if "recursion" in str(error) else error
        raise InvalidRequestError(f"{what} is not readable JSON in UTF-8: {problem}") from None


def checked(name: str, value: Any, kind: Any) -> Any:
    try:
        return _adapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        message = error.errors()[0]["msg"]
        raise InvalidRequestError(f"{name}: {message[0].lower()}{message[1:]} (got {shown(value)})") from None


def shown(value: Any) -> str:
    """For a message. A huge value is not written out first."""
    return _brief.repr(value)[:60]


class Fields:
    """A JSON object, in which null means unset. `finish` refuses the fields that nobody has asked for.

    A `trusted` one is the user's own, such as a row of a batch file. Fields that are unknown or cannot be honoured
    here are then left for `finish` to return, since a server behind the engine may know them.
    """

    def __init__(self, value: Any, where: str = "", *, trusted: bool = False) -> None:
        if not isinstance(value, dict):
            raise InvalidRequestError(f"{where or 'the body'} must be a JSON object, not {shown(value)}")
        self.values: dict[str, Any] = value
        self.where = where
        self.trusted = trusted
        self._prefix = f"{where}." if where else ""
        self._known: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: Any = None, default: Any = None) -> Any:
        """With no `kind`, the caller checks the value."""
        self._known.add(name)
        if (value := self.values.get(name)) is None:
            return default
        return value if kind is None else checked(self._prefix + name, value, kind)

    def require(self, name: str, kind: Any = None) -> Any:
        if name not in self:
            raise InvalidRequestError(f"{self._prefix}{name} is required")
        return self.get(name, kind)

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name, default={}), self._prefix + name)

    def each(self, name: str, *, trusted: bool = False) -> Iterator["Fields"]:
        """The objects in a list."""
        for index, value in enumerate(self.get(name, list, ())):
            yield Fields(value, f"{self._prefix}{name}.{index}", trusted=trusted)

    def pick(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := self.get(name)) is not None}

    def allow(self, *names: str) -> None:
        """For fields that have no bearing on the answer."""
        self._known.update(names)

    def refuse_unless(self, neutral: Mapping[str, tuple[Any, ...]]) -> None:
        """For fields that cannot be honoured: each passes only with a value that asks for nothing."""
        for name, values in neutral.items():
            if (value := self.values.get(name)) is None or value in values:
                self._known.add(name)
            elif not self.trusted:
                raise UnsupportedError(f"this server cannot do {self._prefix}{name}={shown(value)}")

    def finish(self) -> dict[str, Any]:
        if self.trusted:
            return {name: value for name, value in self.values.items() if name not in self._known and value is not None}
        for name, value in self.values.items():
            if name not in self._known and value is not None:
                nearest = difflib.get_close_matches(name[:80], self._known, n=1)
                hint = f"; did you mean {self._prefix + nearest[0]!r}?" if nearest else ""
                raise InvalidRequestError(f"unknown field {self._prefix + name[:80]!r}{hint}")
        return {}


def set_once(fields: dict[str, Any], name: str, value: Any, source: str) -> None:
    """For a field that has several spellings."""
    if value is not None and fields.setdefault(name, value) != value:
        raise InvalidRequestError(f"{source} and {name} disagree; give one of them")
