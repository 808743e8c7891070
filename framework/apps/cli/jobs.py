"""What the job commands share: their flags, and running a job to its report."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from framework.apps.cli.flag_values import parse_adapters
from framework.apps.cli.setup import Setup
from framework.apps.reporting.display import printable

if TYPE_CHECKING:
    from framework.apps.jobs.job import Job

Input = Annotated[
    Path,
    typer.Argument(metavar="INPUT", help="JSONL, JSON, CSV, TSV, xlsx, Parquet, Arrow, a saved data set, or texts."),
]
Output = Annotated[Path, typer.Argument(metavar="OUTPUT", help="Ends in .jsonl, .jsonl.gz, .parquet or .csv.")]
Encoding = Annotated[str | None, typer.Option(help="The input's, such as cp1252. Needed only where it is ambiguous.")]
Sheet = Annotated[str | None, typer.Option(help="The workbook's sheet, where several have the column.")]
Limit = Annotated[int | None, typer.Option(help="Only the first rows. A later run can go on to the rest.")]
OutputPrefix = Annotated[str, typer.Option(help="Put before the names of the columns that are added.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Try the output's failed rows again.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Drop an earlier job's output, and start again.")]
AssumeSameEngine = Annotated[
    bool,
    typer.Option("--assume-same-engine", help="Resume though the engine cannot be identified, or rounds differently."),
]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="It is data, though named like an option. Repeatable.")
]
Quoting = Annotated[
    Literal["auto", "csv", "none"], typer.Option(help="Whether a table's quotes enclose cells, or are plain text.")
]
MaxInFlight = Annotated[int | None, typer.Option(help="Most rows to work on at once.")]
Adapters = Annotated[
    list[str] | None,
    typer.Option("--adapter", metavar="NAME=PATH", help="Load an adapter, for rows that name it. Repeatable."),
]


def run_job(job: Job, setup: Setup, adapters: list[str] | None, report: Callable[[], None] = lambda: None) -> None:
    loaded_with = {name: getattr(setup, name) for name in ("model", "backend", "options", "controller")}
    with job:
        with setup.load(parse_adapters(adapters)) as engine:
            try:
                summary = job.run(engine, loaded_with)
            except KeyboardInterrupt:
                print("interrupted; the same command goes on from here", file=sys.stderr)
                raise
        resumed = f", {summary.resumed} of them from an earlier run" if summary.resumed else ""
        path = printable(str(job.path))
        print(f"{summary.rows} {'row' if summary.rows == 1 else 'rows'} in {path}{resumed}", file=sys.stderr)
        report()
    if summary.cut_off:
        print(f'{summary.cut_off} ran out of tokens (finish_reason is "length"); see --max-tokens', file=sys.stderr)
    if summary.failed:
        print(f"{summary.failed} failed, first {summary.first_failure}", file=sys.stderr)
        print("--retry-failed tries them again", file=sys.stderr)
        raise typer.Exit(1)
