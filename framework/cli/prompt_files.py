"""Prompts from a file: JSON Lines, a JSON list, or text with one prompt a line."""

from pathlib import Path
from typing import Any

from framework.errors import InvalidRequestError
from framework.jobs.reading import TABLES, read_rows
from framework.prepare.prompts import to_request
from framework.requests import InferRequest, RequestLike

_FORMS = {"messages", "prompt", "prompt_token_ids"}
_REQUEST_FIELDS = set(InferRequest.model_fields)


def read_prompts(path: Path, field: str | None, limit: int) -> list[RequestLike]:
    if path.suffix.lower() in TABLES:
        raise InvalidRequestError(f"{path} is a table; give .jsonl, .json, or text with one prompt a line")
    prompts: list[RequestLike] = []
    for row in read_rows(path):
        if len(prompts) == limit:
            raise InvalidRequestError(f"{path} holds more than {limit} prompts; give a part of it")
        try:
            prompts.append(_prompt(row.checked().value, field))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}, line {row.line}: {error}") from None
    if not prompts:
        raise InvalidRequestError(f"{path} holds no prompts")
    return prompts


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
