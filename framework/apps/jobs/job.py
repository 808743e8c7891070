"""A resumable job: one task's answer to each row of a file."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from pydantic import Field

from framework.apps.jobs.flight import Streaks, as_finished
from framework.apps.jobs.identity import engine_identity, file_digest
from framework.apps.jobs.output import Output
from framework.apps.jobs.reading import TABLES
from framework.apps.jobs.record import differences, read_record, record_path, write_record
from framework.apps.jobs.row import Row, as_json
from framework.apps.reporting.display import printable
from framework.contract.base import BaseInferEngine
from framework.contract.errors import (
    AccessError,
    EngineError,
    InferError,
    InvalidRequestError,
    UnsupportedError,
    one_line,
)
from framework.contract.schema import StrictModel

MAX_FAILURES_IN_A_ROW = 100
ROWS_IN_FLIGHT = 512  # for each replica

_RESUME = "what has finished is kept, and the same job run again goes on from there"
_START_AGAIN = "choose another output, or start again with --overwrite"


class Task(Protocol):
    columns: Sequence[str]  # those that `answer` may return

    def rows(self, source: Path) -> Iterator[Row]: ...

    def settings(self) -> dict[str, Any]:
        """What decides the answers, and is known with no engine."""

    def inspect(self, row: Row) -> None:
        """Sees every row before any work. Raises InvalidRequestError if it lacks what the task needs."""

    def start(self, engine: BaseInferEngine, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Takes the engine, and returns the rest of what decides the answers."""

    async def answer(self, index: int, row: Row) -> dict[str, Any]: ...


class JobOptions(StrictModel):
    limit: int | None = Field(default=None, ge=1, lt=2**62)
    output_prefix: str = ""
    retry_failed: bool = False
    overwrite: bool = False
    max_in_flight: int | None = Field(default=None, ge=1, le=1 << 20)
    use_tqdm: bool = True


@dataclass(frozen=True)
class JobSummary:
    rows: int  # in the output
    resumed: int  # those that an earlier run had finished
    failed: int
    first_failure: str | None
    cut_off: int  # those whose `response` ran out of tokens


class _Turn(NamedTuple):
    number: int
    row_index: int
    row: Row
    failed_before: bool


class Job:
    """Making one checks all that needs no engine, and locks the output."""

    def __init__(self, task: Task, source: Path, output: Path, options: JobOptions) -> None:
        self._task, self._source, self._options = task, source, options
        self._error_column = options.output_prefix + "error"
        try:
            _check_paths(source, output)
            self._record = record_path(output)
            self._stamp = self._source_stamp()
            self._settings = {**task.settings(), "input": file_digest(source), "output_prefix": options.output_prefix}
            with contextlib.ExitStack() as undo:
                self.output = undo.enter_context(contextlib.closing(Output(output, options.output_prefix)))
                self._recorded = self._earlier_settings()
                self._total, self._resumed = self._survey()
                undo.pop_all()
        except OSError as error:
            raise InvalidRequestError(f"cannot open {error.filename or output}: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.output.close()

    def run(self, engine: BaseInferEngine, loaded_with: Mapping[str, Any]) -> JobSummary:
        settings = self._settings | engine_identity(engine, loaded_with) | self._task.start(engine, self._recorded)
        self._require_same(settings)
        try:
            self.output.begin()
            if not self._recorded:
                notes = {"release": version("framework-infer"), "input_name": self._source.name}
                write_record(self._record, settings, notes)
            self._answer_rows(engine)
            self.output.put_in_order()
        except OSError as error:
            raise InferError(f"cannot write {self.output.path}: {error.strerror}; {_RESUME}") from error
        return self._summary()

    def _earlier_settings(self) -> dict[str, Any]:
        recorded = read_record(self._record)
        if self.output.is_empty:
            return {}
        if recorded is None:
            raise InvalidRequestError(
                f"{self.output.path} exists, and is no job's output (there is no {self._record.name}); choose another"
            )
        return {} if self._options.overwrite else recorded

    def _require_same(self, settings: Mapping[str, Any]) -> None:
        if found := list(differences(self._recorded, settings)):
            raise InvalidRequestError(f"cannot resume {self.output.path}: {'; '.join(found[:4])}; {_START_AGAIN}")

    def _survey(self) -> tuple[int, int]:
        """Counts the rows and those that are done, and finds what would spoil the whole job."""
        self._require_same(self._settings)
        if self._recorded:
            self.output.scan()
        written = {self._options.output_prefix + name for name in self._task.columns}
        written |= {self._error_column, self.output.number_column}
        limit = self._options.limit or sys.maxsize
        seen = done = usable = 0
        first_problem = None
        for index, row in self._rows(max(limit, self.output.extent)):
            seen += 1
            if clashes := written & row.columns.keys():
                raise InvalidRequestError(
                    f"{self._source}, line {row.line}: the output has a column {min(clashes)!r} too; "
                    "set its columns apart with --output-prefix"
                )
            if (line := self.output.get(index)) is not None:
                own = {name: value for name, value in line.items() if name not in written}
                if own != as_json(row.columns) or not (line.keys() & written) - {self.output.number_column}:
                    raise self._edited(f"its row {index + 1} is not that of line {row.line} of the input")
                done += index < limit and self._is_settled(line)
            try:
                self._task.inspect(row.checked())
                usable += 1
            except InvalidRequestError as error:
                first_problem = first_problem or f"{self._source}, line {row.line}: {error}"
        if not usable:
            raise InvalidRequestError(first_problem or f"{self._source} holds no rows")
        if self.output.extent > seen:
            raise self._edited("it has more rows than the input")
        return min(seen, limit), done

    def _edited(self, sign: str) -> InvalidRequestError:
        return InvalidRequestError(f"cannot resume {self.output.path}, which was edited: {sign}; {_START_AGAIN}")

    def _rows(self, count: int) -> Iterator[tuple[int, Row]]:
        return enumerate(itertools.islice(self._task.rows(self._source), count))

    def _source_stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            status = self._source.stat()
            return status.st_size, status.st_mtime_ns
        return None

    def _is_settled(self, line: Mapping[str, Any]) -> bool:
        if (error := line.get(self._error_column)) is None:
            return True
        # What stopped a job is likely to have failed its last rows too, through no fault of theirs.
        interrupted = self.output.number_column in line and error["type"] == "engine"
        return not (self._options.retry_failed or interrupted)

    def _turns(self, streaks: Streaks) -> Iterator[_Turn]:
        for index, row in self._rows(self._total):
            if (line := self.output.get(index)) is None or not self._is_settled(line):
                if self._source_stamp() != self._stamp:
                    raise InferError(f"{self._source} changed while the job ran; put it back, and {_RESUME}")
                yield _Turn(streaks.start(), index, row, failed_before=line is not None)

    def _answer_rows(self, engine: BaseInferEngine) -> None:
        from tqdm.auto import tqdm  # slow to import inside IPython

        async def answer(turn: _Turn) -> dict[str, Any]:
            return dict(as_json(await self._task.answer(turn.row_index, turn.row.checked())))

        options, streaks = self._options, Streaks()
        limit = options.max_in_flight or ROWS_IN_FLIGHT * getattr(getattr(engine, "info", None), "replicas", 1)
        bar = tqdm(
            total=self._total,
            initial=self._resumed,
            unit="row",
            dynamic_ncols=True,
            smoothing=0.02,  # rows finish in bursts
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=not options.use_tqdm or self._resumed == self._total,
        )
        failures = 0
        with bar, contextlib.closing(as_finished(self._turns(streaks), answer, limit)) as outcomes:
            for turn, outcome in outcomes:
                failed = isinstance(outcome, InferError)
                if isinstance(outcome, InferError):
                    _stop_if_hopeless(engine, outcome)
                    outcome = {"error": _described(outcome, turn.row)}
                    bar.set_postfix(failed=(failures := failures + 1), refresh=False)
                added = {options.output_prefix + name: value for name, value in outcome.items()}
                self.output.append(turn.row_index, as_json(turn.row.columns) | added)
                bar.update()
                # A second failure does not count, or rows that always fail would stop every run at the same place.
                if streaks.finish(turn.number, failed=failed and not turn.failed_before) >= MAX_FAILURES_IN_A_ROW:
                    last = _failure(outcome["error"])
                    raise EngineError(f"stopped after {MAX_FAILURES_IN_A_ROW} failures in a row ({last}); {_RESUME}")

    def _summary(self) -> JobSummary:
        rows, failed, first, cut_off = 0, 0, None, 0
        reason = self._options.output_prefix + "finish_reason"
        for line in self.output:
            rows += 1
            cut_off += "finish_reason" in self._task.columns and line.get(reason) == "length"
            if (error := line.get(self._error_column)) is not None:
                failed, first = failed + 1, first or _failure(error)
        return JobSummary(rows, self._resumed, failed, first, cut_off)


def _check_paths(source: Path, output: Path) -> None:
    source.stat()
    if not source.is_file():
        raise InvalidRequestError(f"{source} is not a plain file, and a job reads its input more than once")
    if output.exists() and not output.is_file():
        raise InvalidRequestError(f"cannot write {output}: it is not a plain file")
    if any(path.exists() and path.samefile(source) for path in (output, record_path(output))):
        raise InvalidRequestError(f"the output would overwrite the input, {source}")
    if output.suffix.lower() in TABLES:
        raise InvalidRequestError(f"the output is JSON Lines, so name it {output.with_suffix('.jsonl')}")


def _stop_if_hopeless(engine: BaseInferEngine, error: InferError) -> None:
    """A refused key, a spent quota and a dead engine are no row's fault, so no row is marked with them."""
    if isinstance(error, AccessError):
        raise AccessError(f"stopped: {error}; {_RESUME}") from error
    if isinstance(error, EngineError) and hasattr(engine, "stats"):
        try:
            engine.stats()
        except UnsupportedError:
            pass
        except EngineError as end:
            raise EngineError(f"stopped: {end}; {_RESUME}") from error


def _described(error: InferError, row: Row) -> dict[str, Any]:
    kinds = {InvalidRequestError: "invalid", UnsupportedError: "unsupported"}
    kind = next((name for each, name in kinds.items() if isinstance(error, each)), "engine")
    return {"line": row.line, "type": kind, "message": one_line(error)}


def _failure(error: Mapping[str, Any]) -> str:
    return printable(f"line {error['line']}: {error['message']}")
