"""What a job does to each row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from framework.apps.jobs.record import Difference
from framework.apps.jobs.row import Row
from framework.apps.jobs.same_engine import ModelWatch
from framework.apps.jobs.source import Source
from framework.runtime.engine import InferEngine


class Task(Protocol):
    source: Source

    @property
    def columns(self) -> Sequence[str]:
        """Those that `answer` may return."""

    def rows(self) -> Iterator[Row]: ...

    def settings(self) -> dict[str, Any]:
        """What decides the answers, and is known with no engine."""

    def inspect(self, row: Row, answered: Mapping[str, Any]) -> Mapping[str, Any]:
        """Sees every row before any work, with the columns of any earlier answer, and returns its request's fields.

        Raises InvalidRequestError if the row lacks what the task needs.
        """

    def start(self, engine: InferEngine, recorded: Mapping[str, Any], watch: ModelWatch) -> dict[str, Any]:
        """Takes the engine, and returns the rest of what decides the answers."""

    def changes_no_answer(self, difference: Difference) -> bool:
        """Whether the rows that are done would be the same under a setting that has changed."""

    async def answer(self, index: int, row: Row) -> dict[str, Any]: ...
