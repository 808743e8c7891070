"""Keeping the control characters of a file, a model or a server out of what any library prints to stderr."""

import logging
import sys
import traceback
import warnings
from typing import Any

from framework.contract.errors import escape_controls


class _EscapedRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return escape_controls(super().getMessage())


class _EscapingFormatter(logging.Formatter):
    """A logged traceback is no part of the record's message."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


def _print_traceback(*error: Any) -> None:
    print(escape_controls("".join(traceback.format_exception(*error))), end="", file=sys.stderr)


def _format_warning(*warning: Any, usual: Any = warnings.formatwarning, **more: Any) -> str:
    return escape_controls(usual(*warning, **more))


def guard_stderr() -> None:
    """For the whole process, so only the command calls it."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.setLogRecordFactory(_EscapedRecord)  # transformers and the hub have handlers of their own
    warnings.formatwarning = _format_warning
    sys.excepthook = _print_traceback
