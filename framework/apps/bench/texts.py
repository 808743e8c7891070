"""The conversations of the workloads that are text."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeAlias, TypeVar

from framework.apps.bench.workloads import WORKLOADS, Workload
from framework.apps.jobs.reading import read_rows
from framework.apps.jobs.row import Row, listed
from framework.contract.errors import InvalidRequestError

Conversation: TypeAlias = list[dict[str, str]]
_Item = TypeVar("_Item")

SHOTS = 5
DATA_FLAGS = {"chat": "--chat-data", "eval": "--eval-data"}
_QUESTION_COLUMNS = ("turns", "question", "prompt", "text")

_EDIT = """\
Here is a Python class. Rename it from Shelf to Library, and write out the whole class again with no other change.

```python
class Shelf:
    def __init__(self, owner):
        self.owner = owner
        self.books = {}
        self.loans = []

    def add(self, title, copies=1):
        if copies < 1:
            raise ValueError("copies must be positive")
        self.books[title] = self.books.get(title, 0) + copies

    def lend(self, title, reader):
        if self.books.get(title, 0) == 0:
            raise KeyError(f"no copy of {title} is left")
        self.books[title] -= 1
        self.loans.append((title, reader))

    def take_back(self, title, reader):
        self.loans.remove((title, reader))
        self.books[title] += 1

    def readers(self):
        return sorted({reader for title, reader in self.loans})

    def summary(self):
        total = sum(self.books.values())
        return f"{self.owner} holds {total} books and has lent {len(self.loans)}"
```"""


@dataclass(frozen=True)
class Texts:
    questions: list[str] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)  # each with its answer

    @classmethod
    def read(cls, chat: Path | None, eval: Path | None) -> Self:
        """Takes the first rows of MT-Bench's and GSM8K's files, or of others with the same columns."""
        return cls(
            _first_rows(chat, WORKLOADS["chat"].requests, _QUESTION_COLUMNS, _question),
            _first_rows(eval, SHOTS + WORKLOADS["eval"].requests, ("question", "answer"), _problem),
        )

    def lacks(self, workload: Workload) -> bool:
        return not {"chat": self.questions, "eval": self.problems}.get(workload.name, True)

    def conversations(self, workload: Workload, rng: random.Random) -> list[Conversation]:
        if workload.name == "chat":
            return [[_user(question)] for question in self.questions[: workload.requests]]
        if workload.name == "edit":
            return [[_user(_EDIT)]]
        prefix = [
            message
            for question, answer in self.problems[:SHOTS]
            for message in (_user(question), {"role": "assistant", "content": answer})
        ]
        # A new number makes the prefix new, even to a cache that cannot be flushed.
        prefix[0] = _user(f"Test {rng.randrange(10**6):06}.\n\n{prefix[0]['content']}")
        return [[*prefix, _user(question)] for question, _ in self.problems[SHOTS : SHOTS + workload.requests]]


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _first_rows(path: Path | None, count: int, columns: tuple[str, ...], take: Callable[[Row], _Item]) -> list[_Item]:
    if path is None:
        return []
    items = []
    for row in itertools.islice(read_rows(path.expanduser(), columns), count):
        try:
            items.append(take(row.checked()))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}, line {row.line}: {error}") from None
    if len(items) < count:
        raise InvalidRequestError(f"{path} has {len(items)} rows, and the workload takes {count}")
    return items


def _question(row: Row) -> str:
    for name in _QUESTION_COLUMNS:
        if value := row.get(name):
            return _text(name, value[0] if isinstance(value, list) else value)
    raise InvalidRequestError(f"none of {listed(_QUESTION_COLUMNS)} has a value (the row has {listed(row.columns)})")


def _problem(row: Row) -> tuple[str, str]:
    return _text("question", row.require("question")), _text("answer", row.require("answer"))


def _text(column: str, value: object) -> str:
    if not isinstance(value, str | int | float):
        raise InvalidRequestError(f"the column {column!r} must hold text, not a {type(value).__name__}")
    return str(value)
