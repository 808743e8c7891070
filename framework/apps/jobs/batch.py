"""A file of requests, answered by any engine."""

import os
from collections.abc import Collection
from pathlib import Path

from framework.apps.jobs.batch_task import BatchTask
from framework.apps.jobs.job import Job, JobOptions, JobSummary
from framework.apps.jobs.table_format import Quoting
from framework.contract.base import BaseInferEngine
from framework.contract.requests import ConfigLike
from framework.runtime.bare import as_engine


def run_batch(
    engine: BaseInferEngine,
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    request_config: ConfigLike = None,
    *,
    field: str | None = None,
    template: str | None = None,
    system: str | None = None,
    raw: bool = False,
    keep: Collection[str] = (),
    per_row: Collection[str] = (),
    quoting: Quoting = "auto",
    limit: int | None = None,
    output_prefix: str = "",
    retry_failed: bool = False,
    overwrite: bool = False,
    assume_same_engine: bool = False,
    max_in_flight: int | None = None,
    use_tqdm: bool = True,
) -> JobSummary:
    """Answers each row of a file, as `framework-infer batch` does. Called again, it resumes."""
    engine = as_engine(engine)
    source, output = Path(input_path).expanduser(), Path(output_path).expanduser()
    task = BatchTask(
        source=source,
        config=request_config,
        field=field,
        template=template,
        system=system,
        raw=raw,
        keep=keep,
        per_row=per_row,
        quoting=quoting,
    )
    options = JobOptions(
        limit=limit,
        output_prefix=output_prefix,
        retry_failed=retry_failed,
        overwrite=overwrite,
        assume_same_engine=assume_same_engine,
        max_in_flight=max_in_flight,
        use_tqdm=use_tqdm,
    )
    with Job(task, source, output, options) as job:
        return job.run(engine, {})
