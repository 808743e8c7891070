"""`framework-infer batch`"""

from typing import Annotated

import typer

from framework.apps.cli import jobs
from framework.apps.cli.flags import Setup, with_shared_flags


@with_shared_flags
def batch(
    setup: Setup,
    source: jobs.Input,
    output: jobs.Output,
    field: Annotated[str | None, typer.Option(help="The column that holds the user's message.")] = None,
    template: Annotated[str | None, typer.Option(help='The user\'s message, such as "Q: {question}".')] = None,
    system: Annotated[str | None, typer.Option(help="A system message, for rows that have none.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue each text, with no chat template.")] = False,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="It is data, though named like an option. Repeatable.")
    ] = None,
    adapters: jobs.Adapters = None,
    limit: jobs.Limit = None,
    output_prefix: jobs.OutputPrefix = "",
    retry_failed: jobs.RetryFailed = False,
    overwrite: jobs.Overwrite = False,
    max_in_flight: jobs.MaxInFlight = None,
) -> None:
    """Answer every row of a file. Run it again, and it resumes.

    Rows have messages or a prompt, and may set sampling options. Exits with 1 if a row failed.
    """
    from framework.apps.jobs.batch import BatchTask
    from framework.apps.jobs.job import Job, JobOptions

    task = BatchTask(source, setup.config, field=field, template=template, system=system, raw=raw, keep=keep or ())
    options = JobOptions(
        limit=limit,
        output_prefix=output_prefix,
        retry_failed=retry_failed,
        overwrite=overwrite,
        max_in_flight=max_in_flight,
    )
    jobs.run_job(Job(task, source, output, options), setup, adapters)
