"""`framework-infer score`"""

import sys
from typing import Annotated

import typer

from framework.apps.cli import jobs
from framework.apps.cli.flags import with_engine_flags
from framework.apps.cli.setup import Setup


@with_engine_flags
def score(
    setup: Setup,
    source: jobs.Input,
    output: jobs.Output,
    field: Annotated[str | None, typer.Option(help="The column of texts to measure. Unset takes text.")] = None,
    context_field: Annotated[str, typer.Option(help="The column of a pair's context.")] = "context",
    continuation_field: Annotated[str, typer.Option(help="The column of a pair's continuation.")] = "continuation",
    whole: Annotated[bool, typer.Option("--whole", help="The whole file is one text.")] = False,
    window: Annotated[
        int | None, typer.Option(min=2, help="Tokens seen at once. Unset takes the context, up to 4096.")
    ] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="Tokens that a window moves on. Unset takes half.")] = None,
    per_token: Annotated[bool, typer.Option("--per-token", help="Also write each token's logprob.")] = False,
    keep: jobs.Keep = None,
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
    """Log-likelihoods of pairs, and perplexities of texts. Run it again, and it resumes.

    Rows have a context and a continuation, or a text of any length. Exits with 1 if a row failed.
    """
    from framework.apps.jobs.job import Job, JobOptions
    from framework.apps.jobs.score import ScoreTask, totals
    from framework.apps.jobs.source import open_source

    task = ScoreTask(
        source=open_source(source, quoting, encoding, sheet),
        field=field,
        context_field=context_field,
        continuation_field=continuation_field,
        whole=whole,
        window=window,
        stride=stride,
        per_token=per_token,
        keep=keep or (),
    )
    options = JobOptions(
        max_in_flight=max_in_flight,
        limit=limit,
        retry_failed=retry_failed,
        overwrite=overwrite,
        assume_same_engine=assume_same_engine,
        output_prefix=output_prefix,
    )
    job = Job(task, output, options)

    def report() -> None:
        figures = {name: value for name, value in totals(job.output, output_prefix).items() if value is not None}
        shown = (f"{name} {value:{'d' if isinstance(value, int) else '.7g'}}" for name, value in figures.items())
        ran = job.task
        assert isinstance(ran, ScoreTask)
        windows = f" (window {ran.window}, stride {ran.stride})" if ran.has_texts else ""
        print(f"total: {', '.join(shown)}{windows}", file=sys.stderr)

    jobs.run_job(job, setup, adapters, report)
