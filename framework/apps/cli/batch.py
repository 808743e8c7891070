"""`framework-infer batch`"""

from typing import Annotated

import typer

from framework.apps.cli import jobs
from framework.apps.cli.flags import with_shared_flags
from framework.apps.cli.setup import Setup


@with_shared_flags
def batch(
    setup: Setup,
    source: jobs.Input,
    output: jobs.Output,
    field: Annotated[str | None, typer.Option(help="The column that holds the user's message.")] = None,
    template: Annotated[str | None, typer.Option(help='The user\'s message, such as "Q: {question}".')] = None,
    system: Annotated[str | None, typer.Option(help="A system message, for rows that have none.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue each text, with no chat template.")] = False,
    keep: jobs.Keep = None,
    per_row: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="A row's own value replaces the flag's. Repeatable.")
    ] = None,
    quoting: jobs.Quoting = "auto",
    encoding: jobs.Encoding = None,
    sheet: jobs.Sheet = None,
    adapters: jobs.Adapters = None,
    limit: jobs.Limit = None,
    output_prefix: jobs.OutputPrefix = "",
    retry_failed: jobs.RetryFailed = False,
    overwrite: jobs.Overwrite = False,
    assume_same_engine: jobs.AssumeSameEngine = False,
    max_in_flight: jobs.MaxInFlight = None,
) -> None:
    """Answer every row of a file. Run it again, and it resumes.

    Rows have messages or a prompt, and may set sampling options. Exits with 1 if a row failed.
    """
    from framework.apps.jobs.batch_task import BatchTask
    from framework.apps.jobs.job import Job, JobOptions
    from framework.apps.jobs.source import open_source

    task = BatchTask(
        source=open_source(source, quoting, encoding, sheet),
        config=setup.config,
        field=field,
        template=template,
        system=system,
        raw=raw,
        keep=keep or (),
        per_row=per_row or (),
    )
    options = JobOptions(
        limit=limit,
        output_prefix=output_prefix,
        retry_failed=retry_failed,
        overwrite=overwrite,
        assume_same_engine=assume_same_engine,
        max_in_flight=max_in_flight,
    )
    jobs.run_job(Job(task, output, options), setup, adapters)
