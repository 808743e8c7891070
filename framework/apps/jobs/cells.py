"""What a table's cell holds as text: a number, or a list or an object, as JSON or as pandas writes it."""

import ast
import contextlib
import json
import re
from typing import Any

from framework.apps.jobs.conversations import is_turn
from framework.apps.jobs.row import AmbiguousRowError
from framework.contract.errors import InvalidRequestError

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])\w+\1\s*:""")
_ROLE = re.compile(r"""(["'])(?:role|from)\1\s*:""")
_IDS = re.compile(r"\s*\[\s*+\d{1,10}+(?:[\s,]++\d{1,10}+)*+\s*\]\s*")
_GROUPED = re.compile(
    r"(?P<digits>-?[1-9]\d{0,2}(?P<mark>[.,' \u00a0\u202f\u2019])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?P<zeros>(?!(?P=mark))[.,]0+)?"
)
_DECIMAL = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?")
_MAX_LITERAL_LENGTH = 1 << 22  # Python's parser takes a hundred times its input in memory


def structured(cell: str) -> Any:
    """The list or object, or else the cell as it is."""
    if cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        if len(cell) <= _MAX_LITERAL_LENGTH:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := ast.literal_eval(cell.strip()), list | dict):
                    return value
    return cell


def as_messages(cell: Any) -> Any:
    """The messages that a cell holds, or else the cell as it is."""
    if not (isinstance(cell, str) and _MESSAGES.match(cell) and _ROLE.search(cell) and cell.rstrip().endswith("]")):
        return cell
    if not isinstance(value := structured(cell), list):
        raise InvalidRequestError("the cell looks like a list of messages, but is not valid JSON; save it as JSON")
    return value if all(is_turn(each) or (isinstance(each, dict) and "role" in each) for each in value) else cell


def as_token_ids(cell: object) -> list[int] | None:
    """numpy writes them with no commas."""
    return [int(each) for each in re.findall(r"\d+", cell)] if isinstance(cell, str) and _IDS.fullmatch(cell) else None


def as_number(cell: str, *, is_whole: bool, has_decimal_point: bool) -> str:
    """A number as any locale writes it, in the form that Python reads. Any other cell is returned as it is."""
    text = cell.strip().replace("\u2212", "-")
    if is_whole and (grouped := _GROUPED.fullmatch(text)):
        mark, digits = grouped["mark"], grouped["digits"]
        if mark in ".," and digits.endswith("000") and digits.count(mark) == 1 and not grouped["zeros"]:
            if not has_decimal_point:
                low, high = digits[:-4], digits.replace(mark, "")
                raise AmbiguousRowError(f"{cell!r} reads both as {low} and as {high}; write it with no separator")
            if mark == ".":
                return text
        return digits.replace(mark, "")
    return text.replace(",", ".") if _DECIMAL.fullmatch(text) else cell
