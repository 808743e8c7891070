"""A resumable job: one task's answer to each row of its input."""

import contextlib
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field

from framework.apps.jobs.destination import export, log_path, require_writable
from framework.apps.jobs.flight import Streaks, as_finished
from framework.apps.jobs.format1 import engine as format1_engine
from framework.apps.jobs.format1 import tasks as format1_tasks
from framework.apps.jobs.image_files import ImageFiles
from framework.apps.jobs.output import Output
from framework.apps.jobs.reading import FileSource
from framework.apps.jobs.record import Difference, JobRecord, differences, read_record, record_path, write_record
from framework.apps.jobs.row import AmbiguousRowError, Row, as_json
from framework.apps.jobs.row_requests import image_files
from framework.apps.jobs.same_engine import ModelWatch, engine_settings, may_be_assumed
from framework.apps.jobs.task import Task
from framework.apps.jobs.writers import Results
from framework.apps.reporting.display import printable
from framework.contract.base import BaseInferEngine
from framework.contract.errors import (
    AccessError,
    EngineError,
    InferError,
    InvalidRequestError,
    LoadError,
    UnsupportedError,
    one_line,
)
from framework.contract.schema import StrictModel
from framework.runtime.bare import as_engine
from framework.runtime.engine import InferEngine
from framework.runtime.fingerprint import file_digest

logger = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW = 100
ROWS_IN_FLIGHT = 512  # for each replica

_RESUME = "what has finished is kept, and the same job run again goes on from there"
_START_AGAIN = "choose another output, or start again with --overwrite"
_MAX_ADAPTER_NAMES = 100_000


class JobOptions(StrictModel):
    limit: int | None = Field(default=None, ge=1, lt=2**62)
    output_prefix: str = ""
    retry_failed: bool = False
    overwrite: bool = False
    assume_same_engine: bool = False
    max_in_flight: int | None = Field(default=None, ge=1, le=1 << 20)
    use_tqdm: bool = True


@dataclass(frozen=True)
class JobSummary:
    rows: int  # in the output
    resumed: int  # those that an earlier run had finished
    failed: int
    first_failure: str | None
    cut_off: int  # those whose `response` ran out of tokens


class _PendingRow(NamedTuple):
    number: int  # in this run
    row_index: int
    row: Row
    failed_before: bool


class Job:
    """Making one checks all that needs no engine, and locks the output."""

    def __init__(self, task: Task, output: Path, options: JobOptions) -> None:
        self._source, self.path, self._options = task.source, output, options
        self._error_column = options.output_prefix + "error"
        try:
            _check_paths(self._source.path if isinstance(self._source, FileSource) else None, output)
            self._record_path = record_path(output)
            self._stamp = self._source.stamp()
            with contextlib.ExitStack() as undo:
                log = output if _began_in_format_1(output) and not options.overwrite else log_path(output)
                self._is_exported = log != output
                self.output = undo.enter_context(contextlib.closing(Output(log, options.output_prefix)))
                self._record = self._earlier_record()
                self._is_format_1 = self._record.format_version == 1
                if not self._is_format_1:
                    require_writable(output)
                if self._is_exported:
                    self._record.exported = self._earlier_export()
                self.task = format1_tasks.under_first_rules(task) if self._is_format_1 else task
                self._settings = task.settings() | {
                    "input": self._source.digest(),
                    "output_prefix": options.output_prefix,
                }
                self._images = ImageFiles(self._source.folder, self._record.settings.get("images", {}))
                self._adapters = {name.removeprefix("adapter ") for name in self._record.settings.get("adapters", ())}
                self._total, self._resumed = self._survey()
                undo.pop_all()
        except OSError as error:
            raise InvalidRequestError(f"cannot open {error.filename or output}: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.output.close()

    def run(self, given: BaseInferEngine, flags: Mapping[str, Any]) -> JobSummary:
        """`flags` are the command's model, backend, options and controller, which format 1 recorded."""
        engine, recorded = as_engine(given), self._record.settings
        watch = ModelWatch(engine, None if self._options.assume_same_engine else recorded.get("served", {}))
        own = self.task.start(engine, recorded, watch)
        if self._is_format_1:
            self._require_same(differences(recorded, format1_engine.engine_identity(given, flags) | own))
            if self._resumed < self._total:
                logger.warning("this job began in format 1, and goes on under its rules; --overwrite takes today's")
        else:
            settings = own | engine_settings(engine, self._adapters)
            # An adapter that was not loaded before has answered no row.
            known = {name: each for name, each in settings["adapters"].items() if name in recorded.get("adapters", ())}
            self._require_same(differences(recorded, settings | {"adapters": known}))
            self._record.settings = self._settings | settings
            self._record.settings |= {"images": self._images.settings, "served": watch.served or {}}
        try:
            if self._is_exported and self._options.overwrite:
                self.path.resolve().unlink(missing_ok=True)  # or it would pass for this job's result
            self.output.begin()
            if self._record.settings != recorded:
                self._save_record()
            self._answer_rows(engine, watch)
            if self._is_exported:  # first, since the lock is on the file that ordering replaces
                export(self.path, self._results(), self._note_export)
            self.output.put_in_order(self._note_order)
        except OSError as error:
            raise InferError(f"cannot write {self.path}: {error.strerror or one_line(error)}; {_RESUME}") from error
        return self._summary()

    def _earlier_record(self) -> JobRecord:
        record, path = read_record(self._record_path), self.output.path
        if self.output.is_empty:
            return JobRecord()
        if record is None:
            raise InvalidRequestError(
                f"{path} exists, and is no job's output (there is no {self._record_path.name}); choose another"
            )
        if not self._options.overwrite:
            return record
        prefix = str(record.settings.get("output_prefix", ""))
        if record.format_version == 1:
            is_own = self.output.holds_only(prefix, [], lambda line: format1_tasks.is_answer(line, prefix))
        else:
            is_own = self.output.holds_only(prefix, record.ordered)
        if not is_own:
            raise InvalidRequestError(
                f"{path} is not as a job left it, so --overwrite does not replace it; delete it, or choose another"
            )
        return JobRecord()

    def _earlier_export(self) -> list[str]:
        """The digest of the file that is to be replaced, which must be as this job left it."""
        if not (self.path.exists() and self.path.stat().st_size):
            return []
        record, found = read_record(self._record_path), file_digest(self.path)
        if record is None:
            raise InvalidRequestError(
                f"{self.path} exists, and is no job's output (there is no {self._record_path.name}); choose another"
            )
        if found not in record.exported:
            raise InvalidRequestError(
                f"{self.path} is not as a job left it, so it is not replaced; move it away, or choose another output"
            )
        if self.output.is_empty and not self._options.overwrite:
            raise InvalidRequestError(f"cannot resume {self.path}: {self.output.path.name} is gone; {_START_AGAIN}")
        return [found]

    def _note_export(self, digest: str) -> None:
        """The one before stays too, since a kill may come before the file is replaced."""
        self._require_same_source()
        self._earlier_export()  # it may have been edited while the job ran
        self._record.exported = [*dict.fromkeys([*self._record.exported[:1], digest])]
        self._save_record()

    def _results(self) -> Results:
        prefix = self._options.output_prefix
        added = [prefix + name for name in (*self.task.columns, "error")]

        def rows() -> Iterator[tuple[dict[str, Any], dict[str, Any]] | None]:
            for index, row in self._rows(self.output.extent):
                line = self.output.get(index)
                yield None if line is None else (row.columns, {name: line[name] for name in added if name in line})

        self._require_same_source()
        return Results(rows, self._source.batches, added, prefix)

    def _save_record(self) -> None:
        if not self._is_format_1:
            write_record(self._record_path, self._record, Path(self._source.name).name)

    def _note_order(self, stamp: dict[str, Any]) -> None:
        """The one before stays too, since a kill may come before the file is replaced."""
        self._record.ordered = [*self.output.matching(self._record.ordered), stamp]
        self._save_record()

    def _require_same(self, found: Iterable[Difference]) -> None:
        left = [each for each in found if not self.task.changes_no_answer(each)]
        left = [each for each in left if not (self._options.assume_same_engine and may_be_assumed(each))]
        if certain := [each for each in left if not may_be_assumed(each)]:
            raise InvalidRequestError(f"cannot resume {self.path}: {_joined(certain)}; {_START_AGAIN}")
        if left:
            raise InvalidRequestError(
                f"cannot resume {self.path}: {_joined(left)}; if the engine answers as it did before, pass "
                f"--assume-same-engine, or else {_START_AGAIN}"
            )

    def _survey(self) -> tuple[int, int]:
        """Counts the rows and those that are done, and finds what would spoil the whole job."""
        self._require_same(differences(self._record.settings, self._settings))
        is_resumed, prefix = not (self.output.is_empty or self._options.overwrite), self._options.output_prefix
        if is_resumed:
            self.output.scan()
        written = {prefix + name for name in self.task.columns} | {self._error_column, self.output.number_column}
        limit = self._options.limit or sys.maxsize
        seen = done = usable = 0
        first_problem = None
        for index, row in self._rows(max(limit, self.output.extent, self._images.rows_before)):
            seen += 1
            if clashes := written & row.columns.keys():
                raise InvalidRequestError(
                    f"{self._source.name}, line {row.line}: the output has a column {min(clashes)!r} too; "
                    "set its columns apart with --output-prefix"
                )
            if (line := self.output.get(index)) is not None:
                own = {name: value for name, value in line.items() if name not in written}
                if own != as_json(row.columns) or not (line.keys() & written) - {self.output.number_column}:
                    raise self._edited(f"its row {index + 1} is not that of line {row.line} of the input")
                done += index < limit and self._is_settled(line)
            elif is_resumed and not (index or self.output.extent or self.output.starts_as(as_json(row.columns))):
                raise self._edited("it holds no row of the input")
            try:
                answered = {name: (line or {}).get(prefix + name) for name in self.task.columns}
                self._note_needs(index, self.task.inspect(row.checked(), answered))
                usable += 1
            except AmbiguousRowError as error:
                raise InvalidRequestError(f"{self._source.name}, line {row.line}: {error}") from None
            except (InvalidRequestError, UnsupportedError) as error:
                first_problem = first_problem or f"{self._source.name}, line {row.line}: {error}"
        if not usable:
            raise InvalidRequestError(first_problem or f"{self._source.name} holds no rows")
        if self.output.extent > seen:
            raise self._edited("it has more rows than the input")
        if self._images.have_changed:
            raise InvalidRequestError(f"cannot resume {self.path}: an image file has changed; {_START_AGAIN}")
        return min(seen, limit), done

    def _note_needs(self, index: int, fields: Mapping[str, Any]) -> None:
        if isinstance(adapter := fields.get("adapter"), str) and len(self._adapters) < _MAX_ADAPTER_NAMES:
            self._adapters.add(adapter)
        for name in () if self._is_format_1 else image_files(fields):
            self._images.add(index, name)

    def _edited(self, sign: str) -> InvalidRequestError:
        return InvalidRequestError(f"cannot resume {self.output.path}, which was edited: {sign}; choose another output")

    def _rows(self, count: int) -> Iterator[tuple[int, Row]]:
        return enumerate(itertools.islice(self.task.rows(), count))

    def _require_same_source(self) -> None:
        if self._source.stamp() != self._stamp:
            raise InferError(f"{self._source.name} changed while the job ran; put it back, and {_RESUME}")

    def _is_settled(self, line: Mapping[str, Any]) -> bool:
        if (error := line.get(self._error_column)) is None:
            return True
        # What stopped a job is likely to have failed its last rows too, through no fault of theirs.
        interrupted = self.output.number_column in line and error["type"] == "engine"
        return not (self._options.retry_failed or interrupted)

    def _pending(self, streaks: Streaks) -> Iterator[_PendingRow]:
        seen = 0
        for index, row in self._rows(self._total):
            seen += 1
            if (line := self.output.get(index)) is None or not self._is_settled(line):
                self._require_same_source()
                yield _PendingRow(streaks.start(), index, row, failed_before=line is not None)
        if seen < self._total:  # it was cut short, and the job would pass for complete
            self._require_same_source()

    def _answer_rows(self, engine: InferEngine, watch: ModelWatch) -> None:
        from tqdm.auto import tqdm  # slow to import inside IPython

        async def answer(pending: _PendingRow) -> dict[str, Any]:
            return dict(as_json(await self.task.answer(pending.row_index, pending.row.checked())))

        options, streaks = self._options, Streaks()
        limit = options.max_in_flight or ROWS_IN_FLIGHT * (engine.info.model_extra or {}).get("replicas", 1)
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
        with bar, contextlib.closing(as_finished(self._pending(streaks), answer, limit)) as outcomes:
            for pending, outcome in outcomes:
                failed = isinstance(outcome, InferError)
                if isinstance(outcome, InferError):
                    _stop_if_hopeless(engine, outcome)
                    outcome = {"error": _described(outcome, pending.row)}
                    bar.set_postfix(failed=(failures := failures + 1), refresh=False)
                if watch.served and watch.served != self._record.settings.get("served"):
                    self._record.settings["served"] = watch.served
                    self._save_record()
                added = {options.output_prefix + name: value for name, value in outcome.items()}
                self.output.append(pending.row_index, as_json(pending.row.columns) | added)
                bar.update()
                # A second failure does not count, or rows that always fail would stop every run at the same place.
                if streaks.finish(pending.number, failed=failed and not pending.failed_before) >= MAX_FAILURES_IN_A_ROW:
                    last = _failure(outcome["error"])
                    raise EngineError(f"stopped after {MAX_FAILURES_IN_A_ROW} failures in a row ({last}); {_RESUME}")

    def _summary(self) -> JobSummary:
        rows, failed, first, cut_off = 0, 0, None, 0
        reason = self._options.output_prefix + "finish_reason"
        for line in self.output:
            rows += 1
            cut_off += "finish_reason" in self.task.columns and line.get(reason) == "length"
            if (error := line.get(self._error_column)) is not None:
                failed, first = failed + 1, first or _failure(error)
        return JobSummary(rows, self._resumed, failed, first, cut_off)


def _joined(found: list[Difference]) -> str:
    return "; ".join(map(str, found[:4]))


def _began_in_format_1(output: Path) -> bool:
    """Its output was its log, whatever its name."""
    record = read_record(record_path(output))
    return record is not None and record.format_version == 1 and output.exists() and output.stat().st_size > 0


def _check_paths(source: Path | None, output: Path) -> None:
    if source is not None:
        source.stat()
        if not source.is_file():
            raise InvalidRequestError(f"{source} is not a plain file, and a job reads its input more than once")
    for path in (output, log_path(output)):
        if path.exists() and not path.is_file():
            raise InvalidRequestError(f"cannot write {path}: it is not a plain file")
    if source and any(
        path.exists() and path.samefile(source) for path in (output, log_path(output), record_path(output))
    ):
        raise InvalidRequestError(f"the output would overwrite the input, {source}")


def _stop_if_hopeless(engine: InferEngine, error: InferError) -> None:
    """A refused key, a spent quota, another model and a dead engine are no row's fault, so none is marked with them."""
    if isinstance(error, AccessError):
        raise AccessError(f"stopped: {error}; {_RESUME}") from error
    if isinstance(error, LoadError):
        raise EngineError(f"stopped: {error}; what has finished is kept, and the first model can go on") from error
    if isinstance(error, EngineError):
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
