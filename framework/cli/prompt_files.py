"""Prompts from a file: JSON Lines, a JSON list, or text with one prompt a line."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework.cli.input_text import read_text
from framework.errors import InvalidRequestError
from framework.prompts import to_request
from framework.requests import InferRequest, RequestLike

_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls")
_FORMS = {"messages", "prompt", "prompt_token_ids"}
_REQUEST_FIELDS = set(InferRequest.model_fields)


def read_prompts(path: Path, field: str | None, limit: int) -> list[RequestLike]:
    if path.suffix.lower() in _TABLES:
        raise InvalidRequestError(f"{path} is a table; give .jsonl, .json, or text with one prompt a line")
    try:
        with path.open("rb") as stream:
            text = read_text(stream, str(path))
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None

    prompts: list[RequestLike] = []
    for place, row in _rows(path, text):
        if len(prompts) == limit:
            raise InvalidRequestError(f"{path} holds more than {limit} prompts; give a part of it")
        try:
            prompts.append(_prompt(row, field))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}, {place}: {error}") from None
    if not prompts:
        raise InvalidRequestError(f"{path} holds no prompts")
    return prompts


def _rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        rows = _parsed(text, path, first_line=1)
        if not isinstance(rows, list):
            raise InvalidRequestError(f"{path} must hold a list of prompts, not one {type(rows).__name__}")
        yield from ((f"item {number}", row) for number, row in enumerate(rows, start=1))
        return
    is_json = suffix in (".jsonl", ".ndjson") or re.match(r'\s*\[?\s*\{\s*"', text)
    for number, line in enumerate(io.StringIO(text), start=1):
        if line.strip():
            yield f"line {number}", _parsed(line.rstrip(), path, number) if is_json else line.rstrip("\n")


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        hint = "; a .json file holds one list, and a .jsonl file one value a line"
        raise InvalidRequestError(f"{path}, {where}: not valid JSON ({error.msg}){hint}") from None
    except (ValueError, RecursionError):
        raise InvalidRequestError(f"{path}, line {first_line}: the JSON is too deep, or a number too long") from None


def _prompt(row: Any, field: str | None) -> RequestLike:
    if field is not None:
        if not isinstance(row, dict) or field not in row:
            raise InvalidRequestError(f"there is no field {field!r}")
        row = row[field]
    elif isinstance(row, dict) and "role" not in row and not (row.keys() & _FORMS and row.keys() <= _REQUEST_FIELDS):
        names = ", ".join(map(repr, list(row)[:8])) or "no fields"
        raise InvalidRequestError(f"this is not a request (it has {names}); name the prompt's field with --field")
    request = to_request(row, chat=True)
    return row if isinstance(row, str) else request
