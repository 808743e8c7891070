"""Lists and objects that a table's cell holds as text: as JSON, or as pandas writes them."""

import ast
import contextlib
import json
import re
from typing import Any

from framework.contract.errors import InvalidRequestError

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])\w+\1\s*:""")
_ROLE = re.compile(r"""(["'])role\1\s*:""")
_IDS = re.compile(r"\s*\[\s*+\d{1,10}+(?:[\s,]++\d{1,10}+)*+\s*\]\s*")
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


def as_messages(cell: str) -> Any:
    """The messages that a cell holds, or else the cell as it is."""
    if not (_MESSAGES.match(cell) and _ROLE.search(cell) and cell.rstrip().endswith("]")):
        return cell
    if not isinstance(value := structured(cell), list):
        raise InvalidRequestError("the cell looks like a list of messages, but is not valid JSON; save it as JSON")
    return value if all(isinstance(each, dict) and "role" in each for each in value) else cell


def as_token_ids(cell: str) -> list[int] | None:
    """numpy writes them with no commas."""
    return [int(each) for each in re.findall(r"\d+", cell)] if _IDS.fullmatch(cell) else None
