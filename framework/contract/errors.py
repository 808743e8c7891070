"""The exception tree."""

import difflib
import re
import traceback
from collections.abc import Iterable
from typing import Any

# What a terminal obeys, and what reorders the text around it.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Text from a file, a model or a server, made safe for a terminal. Tabs and newlines stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class InferError(Exception):
    """The root of every error this package raises."""

    def __str__(self) -> str:
        return escape_controls(super().__str__())


class InvalidRequestError(InferError, ValueError):
    """A request, config or option is wrong in itself."""


class UnsupportedError(InferError):
    """The backend cannot do what was asked, as written."""


class EngineError(InferError):
    """The engine failed, or is closed."""


class LoadError(EngineError):
    """A model or backend could not be loaded."""


class AccessError(EngineError):
    """The server refused the key, or the quota is spent, so no request can succeed."""


class RequestCancelledError(InferError):
    """The request was cancelled before it finished."""


class ResultTimeoutError(InferError, TimeoutError):
    """The result was not ready in time. The request goes on."""


class BatchError(InferError):
    """Some requests failed. `results` holds a response or an error for each request, in order."""

    def __init__(self, message: str, results: list[Any]) -> None:
        super().__init__(message)
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.results)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}" + (f"; choose from {', '.join(choices)}" if choices else "")


def one_line(error: BaseException) -> str:
    """Another library's exception, fit to quote in a message of ours."""
    text = escape_controls(" ".join(str(error).split()))
    if isinstance(error, InferError):
        return text
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__


def engine_error(what: str, cause: BaseException) -> EngineError:
    """Keeps the cause's traceback only as text: its frames would hold the model for as long as the error is kept."""
    error = EngineError(f"{what}: {one_line(cause)}")
    if cause.__traceback__ is not None:  # else it has been here, for another request, and its note would double
        cause.add_note(escape_controls("".join(traceback.format_exception(cause)).rstrip()))
    cause.__traceback__ = cause.__cause__ = cause.__context__ = None
    error.__cause__ = cause
    return error


def missing_extra(what: str, extra: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs the {extra} extra: in the project's clone, run pip install '.[{extra}]'")
