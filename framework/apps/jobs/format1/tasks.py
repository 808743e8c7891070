"""`batch` and `score`, as format 1 read their rows."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from framework.apps.jobs.batch_task import BatchTask
from framework.apps.jobs.format1 import bodies, prompts
from framework.apps.jobs.format1.reading import read_rows
from framework.apps.jobs.record import Difference
from framework.apps.jobs.row import Row
from framework.apps.jobs.row_requests import PROMPT_FORMS, REQUEST_FIELDS
from framework.apps.jobs.score import ScoreTask
from framework.apps.jobs.task import Task
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.responses import ChatCompletionResponse, Score

_ANSWERS = ({"response", "finish_reason", "usage"}, {"logprob", "counts"})


def under_first_rules(task: Task) -> Task:
    if not isinstance(task, BatchTask | ScoreTask):
        return task  # its command differs from the record's, so it is refused
    kind = _Batch if isinstance(task, BatchTask) else _Score
    return kind(**{field.name: getattr(task, field.name) for field in dataclasses.fields(task)})


def is_answer(line: Mapping[str, Any], prefix: str) -> bool:
    """Format 1 kept no digest of its output, so only the columns tell that a job wrote a line."""
    error = line.get(prefix + "error")
    is_failure = isinstance(error, dict) and error.keys() == {"line", "type", "message"}
    return is_failure or any(all(prefix + name in line for name in names) for names in _ANSWERS)


class _Batch(BatchTask):
    columns = tuple(name for name in BatchTask.columns if name != "parsed")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._requests.read_body = bodies.body_fields
        self._requests.reads_data_sets = False
        if self.field is None and self.template is None:
            self._requests.wanted = PROMPT_FORMS

    def rows(self) -> Iterator[Row]:
        return read_rows(self.source, self._requests.wanted)

    def _refuse_conflicts(self, fields: Mapping[str, Any], in_body: bool) -> None:
        """A row's option replaced the job's."""

    def changes_no_answer(self, difference: Difference) -> bool:
        """The context was recorded only where `max_tokens` was unset."""
        return difference.name == "max_model_len" and self._config.max_tokens is not None

    async def _respond(self, fields: Mapping[str, Any], row: Row, config: RequestConfig) -> ChatCompletionResponse:
        fields = prompts.with_parts_glued(fields)
        return await prompts.infer(self._engine, fields, await self._request(fields, row), config)


class _Score(ScoreTask):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._requests.reads_data_sets = False

    def rows(self) -> Iterator[Row]:
        return read_rows(self.source, self._wanted, whole=self.whole)

    def _window_prefix(self) -> list[int]:
        return []

    def _text_fields(self, row: Row) -> dict[str, Any]:
        return {}

    def _context(self, row: Row) -> dict[str, Any]:
        """Beside a context, only the adapter was read."""
        fields = prompts.with_parts_glued(super()._context(row))
        has_context = row.column_named(self.context_field) is not None
        kept = {"messages", "prompt", "prompt_token_ids", "adapter"} if has_context else REQUEST_FIELDS
        return {name: value for name, value in fields.items() if name in kept}

    async def _score_pair(self, fields: Mapping[str, Any], context: InferRequest, continuation: Any) -> Score:
        return await super()._score_pair(fields, *prompts.pair(self._engine, fields, context, continuation))
