"""A request's body: read within limits, and then taken apart field by field so that none is ignored."""

import asyncio
import difflib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic_core
from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request

from framework import InvalidRequestError, UnsupportedError
from framework_server.failures import HttpError
from framework_server.traffic import Ticket

MAX_VALUES = 4_000_000  # a parsed value takes up to 30 times its bytes
MAX_NESTING = 200  # the parser's own limit
_SILENT_SECONDS = 30


async def read_body(request: Request, ticket: Ticket | None, limit: int) -> bytearray:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HttpError(415, "send the body with Content-Type: application/json")
    too_large = HttpError(413, f"the body is above the limit of {limit} bytes")
    length = request.headers.get("content-length", "")
    if length.isdecimal() and (len(length) > 20 or int(length) > limit):
        raise too_large
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_SILENT_SECONDS) as silence:
            async for part in request.stream():
                if len(body) + len(part) > limit:
                    raise too_large
                if ticket is not None:
                    ticket.hold_bytes(len(part))
                body += part
                silence.reschedule(loop.time() + _SILENT_SECONDS)
    except TimeoutError:
        raise HttpError(408, f"no more of the body came for {_SILENT_SECONDS} s") from None
    return body


def parse_json(text: bytes | bytearray, what: str) -> Any:
    if len(text) > MAX_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise HttpError(413, f"{what} has more than {MAX_VALUES} commas and brackets")
    try:
        return pydantic_core.from_json(text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        problem = f"it nests more than {MAX_NESTING} levels deep" if "recursion" in str(error) else error
        raise InvalidRequestError(f"{what} is not readable JSON in UTF-8: {problem}") from None


def parse_body(body: bytes | bytearray) -> "Fields":
    return Fields(parse_json(body, "the body"), "")


_adapter = functools.cache(TypeAdapter)


def checked(name: str, value: Any, kind: Any) -> Any:
    try:
        return _adapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        message = error.errors()[0]["msg"]
        raise InvalidRequestError(f"{name}: {message[0].lower()}{message[1:]} (got {shown(value)})") from None


def shown(value: Any) -> str:
    return f"{value!r:.60}"


class Fields:
    """A JSON object. Null means unset. `finish` refuses whatever nobody has asked for."""

    def __init__(self, value: Any, where: str) -> None:
        if not isinstance(value, dict):
            raise InvalidRequestError(f"{where or 'the body'} must be a JSON object, not {shown(value)}")
        self._values: dict[str, Any] = value
        self.where = where
        self._prefix = f"{where}." if where else ""
        self._known: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def get(self, name: str, kind: Any = None, default: Any = None) -> Any:
        """With no `kind`, the caller checks the value."""
        self._known.add(name)
        if (value := self._values.get(name)) is None:
            return default
        return value if kind is None else checked(self._prefix + name, value, kind)

    def require(self, name: str, kind: Any = None) -> Any:
        if name not in self:
            raise InvalidRequestError(f"{self._prefix}{name} is required")
        return self.get(name, kind)

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name, default={}), self._prefix + name)

    def pick(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := self.get(name)) is not None}

    def allow(self, *names: str) -> None:
        """For fields that have no bearing on the answer."""
        self._known.update(names)

    def refuse_unless(self, neutral: Mapping[str, tuple[Any, ...]]) -> None:
        """For fields that cannot be honoured: each passes only with a value that asks for nothing."""
        for name, values in neutral.items():
            if (value := self.get(name)) is not None and value not in values:
                raise UnsupportedError(f"this server cannot do {self._prefix}{name}={shown(value)}")

    def finish(self) -> None:
        for name in self._values:
            if name not in self._known:
                nearest = difflib.get_close_matches(name[:80], self._known, n=1)
                hint = f"; did you mean {self._prefix + nearest[0]!r}?" if nearest else ""
                raise InvalidRequestError(f"unknown field {self._prefix + name[:80]!r}{hint}")


def set_once(fields: dict[str, Any], name: str, value: Any, source: str) -> None:
    """For a field that has several spellings."""
    if value is not None and fields.setdefault(name, value) != value:
        raise InvalidRequestError(f"{source} and {name} disagree; give one of them")
