"""Text with `{column}` placeholders. Unlike `str.format`, it takes any column's name, and reaches no attribute."""

import json
import re

from framework.apps.jobs.row import Row, as_json
from framework.contract.errors import InvalidRequestError

_PART = re.compile(r'\{\{|\}\}|\{([^{}"\n]+)\}')  # a quote makes it JSON, which a prompt may well show


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = [name for name in _PART.findall(text) if name]
        if not self.columns:
            raise InvalidRequestError('the template names no column; write one in braces, as in "Q: {question}"')

    def fill(self, row: Row) -> str:
        return _PART.sub(lambda part: text_of(row.require(part[1])) if part[1] else part[0][0], self._text)


def text_of(value: object) -> str:
    plain = as_json(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
