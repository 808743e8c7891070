"""A file or a frame of requests, answered by any engine."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from framework.apps.jobs.batch_task import BatchTask
from framework.apps.jobs.job import Job, JobOptions, JobSummary
from framework.apps.jobs.source import open_source
from framework.apps.jobs.table_format import Quoting
from framework.contract.base import BaseInferEngine
from framework.contract.requests import ConfigLike
from framework.runtime.bare import as_engine


def run_batch(
    engine: BaseInferEngine,
    input_path: Any,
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
    encoding: str | None = None,
    sheet: str | None = None,
    limit: int | None = None,
    output_prefix: str = "",
    retry_failed: bool = False,
    overwrite: bool = False,
    assume_same_engine: bool = False,
    max_in_flight: int | None = None,
    use_tqdm: bool = True,
) -> JobSummary:
    """Answers each row, as `framework-infer batch` does. Called again, it resumes.

    The input is a path, a pandas or polars frame, a `datasets.Dataset`, an Arrow table or a list of rows. The output's
    name picks its format.
    """
    engine = as_engine(engine)
    task = BatchTask(
        source=open_source(input_path, quoting, encoding, sheet),
        config=request_config,
        field=field,
        template=template,
        system=system,
        raw=raw,
        keep=keep,
        per_row=per_row,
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
    with Job(task, Path(output_path).expanduser(), options) as job:
        return job.run(engine, {})
