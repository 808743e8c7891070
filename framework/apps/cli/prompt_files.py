"""The prompts that `compare` reads from a file, in any of a job's formats."""

import itertools
from pathlib import Path

from framework.apps.jobs.cells import as_messages
from framework.apps.jobs.reading import read_rows
from framework.apps.jobs.row import Row, listed
from framework.apps.jobs.row_requests import PROMPT_FORMS, RowRequests
from framework.apps.jobs.table_format import Quoting
from framework.contract.errors import InvalidRequestError
from framework.contract.requests import InferRequest, RequestLike
from framework.pipeline.prepare.prompts import to_request


def read_prompts(path: Path, field: str | None, limit: int | None, most: int, quoting: Quoting) -> list[RequestLike]:
    prompts: list[RequestLike] = []
    for row in itertools.islice(read_rows(path, PROMPT_FORMS if field is None else [field], quoting=quoting), limit):
        if len(prompts) == most:
            raise InvalidRequestError(f"{path} holds more than {most} prompts; take the first with --limit")
        try:
            prompts.append(_prompt(row.checked(), field))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}, line {row.line}: {error}") from None
    if not prompts:
        raise InvalidRequestError(f"{path} holds no prompts")
    return prompts


def _prompt(row: Row, field: str | None) -> RequestLike:
    value = row.value if field is None else row.require(field)
    if row.is_untyped and field is not None:
        value = as_messages(value)
    elif row.is_untyped and value.keys() <= InferRequest.model_fields.keys():
        value = RowRequests(Path(), None, None, None, False, ()).fields(row)
    if field is None and isinstance(value, dict) and "role" not in value:
        is_request = value.keys() & PROMPT_FORMS and value.keys() <= InferRequest.model_fields.keys()
        if not is_request:
            raise InvalidRequestError(f"this is not a request (it has {listed(value)}); name the prompt with --field")
    request = to_request(value, chat=True)
    return value if isinstance(value, str) else request
