"""`framework-infer embed` and `framework-infer classify`"""

from typing import Annotated

import typer

from framework.apps.cli import jobs
from framework.apps.cli.flags import with_engine_flags
from framework.apps.cli.setup import Setup

Field = Annotated[str | None, typer.Option(help="The column of texts or conversations. Unset takes text or messages.")]
Template = Annotated[str | None, typer.Option(help='The text, such as "{title}: {body}".')]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut an input to the context, where it would fail.")]


@with_engine_flags
def embed(
    setup: Setup,
    source: jobs.Input,
    output: jobs.Output,
    field: Field = None,
    template: Template = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of the checkpoint's prompts, such as query.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A text to put before each input instead.")] = None,
    dimensions: Annotated[int | None, typer.Option(help="Keep only the first ones.")] = None,
    normalize: Annotated[bool | None, typer.Option(help="Scale to length 1. Unset follows the checkpoint.")] = None,
    truncate: Truncate = False,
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
    """An embedding for every row of a file. Run it again, and it resumes.

    Name an embedding model with --model. Exits with 1 if a row failed.
    """
    from framework.apps.jobs.job import Job, JobOptions
    from framework.apps.jobs.pooling_task import PoolingJobTask
    from framework.apps.jobs.source import open_source
    from framework.contract.pooling import PoolingConfig

    rows = open_source(source, quoting, encoding, sheet)
    config = PoolingConfig(
        task="embed",
        truncate=truncate,
        prompt_name=prompt_name,
        prompt=prompt,
        dimensions=dimensions,
        normalize=normalize,
    )
    task = PoolingJobTask(rows, config, field=field, template=template, keep=keep or ())
    options = JobOptions(
        limit=limit,
        output_prefix=output_prefix,
        retry_failed=retry_failed,
        overwrite=overwrite,
        assume_same_engine=assume_same_engine,
        max_in_flight=max_in_flight,
    )
    jobs.run_job(Job(task, output, options), setup, adapters)


@with_engine_flags
def classify(
    setup: Setup,
    source: jobs.Input,
    output: jobs.Output,
    field: Field = None,
    template: Template = None,
    pair_field: Annotated[
        str | None, typer.Option(help="The column of a pair's second text: a document, or the answer to reward.")
    ] = None,
    truncate: Truncate = False,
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
    """A classifier's or reward model's logits for every row of a file. Run it again, and it resumes.

    Name the model with --model. Exits with 1 if a row failed.
    """
    from framework.apps.jobs.job import Job, JobOptions
    from framework.apps.jobs.pooling_task import PoolingJobTask
    from framework.apps.jobs.source import open_source
    from framework.contract.pooling import PoolingConfig

    rows = open_source(source, quoting, encoding, sheet)
    config = PoolingConfig(task="classify", truncate=truncate)
    task = PoolingJobTask(rows, config, field=field, template=template, pair_field=pair_field, keep=keep or ())
    options = JobOptions(
        limit=limit,
        output_prefix=output_prefix,
        retry_failed=retry_failed,
        overwrite=overwrite,
        assume_same_engine=assume_same_engine,
        max_in_flight=max_in_flight,
    )
    jobs.run_job(Job(task, output, options), setup, adapters)
