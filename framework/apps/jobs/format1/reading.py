"""The files that format 1 read: UTF-8 or UTF-16 text, and Parquet."""

from collections.abc import Collection, Iterator

from framework.apps.jobs.arrow_rows import file_batches, is_parquet
from framework.apps.jobs.format1.tables import table_rows
from framework.apps.jobs.reading import TABLES, FileSource, json_or_text_rows, whole_text
from framework.apps.jobs.row import Row
from framework.apps.jobs.source import Source
from framework.apps.jobs.text import as_text, numbered_lines
from framework.contract.errors import InvalidRequestError


def read_rows(source: Source, wanted: Collection[str], *, whole: bool = False) -> Iterator[Row]:
    if not isinstance(source, FileSource):
        raise InvalidRequestError("this job began on a file, so it resumes only on that file")
    suffix = source.path.suffix.lower()
    with source.reporting_errors(), source.path.open("rb") as stream:
        if is_parquet(stream, suffix):
            batches = file_batches(stream, source.path, with_index=False)
            values = (value for batch in batches for value in batch.to_pylist())
            yield from (Row(number, value) for number, value in enumerate(values, start=1))
            return
        with as_text(stream, source.name) as text:
            if whole:
                yield whole_text(text, source.name)
            elif suffix in TABLES:
                yield from table_rows(numbered_lines(text, source.name), source.name, wanted)
            else:
                yield from json_or_text_rows(text, source.name, suffix)
