"""Any job's output, as a pandas frame."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from framework.apps.jobs.arrow_rows import json_decoder
from framework.apps.jobs.compression import open_decompressed, plain_suffix
from framework.apps.jobs.destination import DELIMITERS, PARQUET, log_path
from framework.apps.jobs.extras import import_extra
from framework.apps.jobs.output import ROW_NUMBER, parsed_line
from framework.apps.jobs.pandas_index import with_index_restored
from framework.apps.jobs.record import JobRecord, read_record, record_path
from framework.apps.jobs.writers import original_text
from framework.contract.errors import InvalidRequestError, one_line
from framework.runtime.fingerprint import file_digest


def read_output(path: str | os.PathLike[str]) -> Any:
    """A job's output in any format, as a pandas frame in the input's order. One that stopped gives its rows so far."""
    pandas, output = import_extra("pandas", "read_output"), Path(path).expanduser()
    try:
        record = read_record(record_path(output))
        prefix = str(record.settings.get("output_prefix", "")) if record else ""
        frame = with_index_restored(_read(pandas, output, record, prefix))
    except InvalidRequestError:
        raise
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"cannot read {output}: {one_line(error)}") from None
    if prefix + "error" not in frame:  # so that a program can always ask for it
        frame[prefix + "error"] = None
    return frame


def _read(pandas: Any, output: Path, record: JobRecord | None, prefix: str) -> Any:
    log, suffix = log_path(output), plain_suffix(output)
    if log.exists() and not output.exists():
        return _from_lines(pandas, log, prefix)
    if suffix not in (*PARQUET, *DELIMITERS) or (record and record.format_version == 1):
        return _from_lines(pandas, output, prefix)
    if suffix in PARQUET:
        return _from_parquet(pandas, output)
    if record and log.exists() and file_digest(output) in record.exported:  # it has the types that CSV lacks
        return _from_lines(pandas, log, prefix)
    return _from_csv(pandas, output)


def _from_lines(pandas: Any, path: Path, prefix: str) -> Any:
    rows: dict[int, dict[str, Any]] = {}
    with open_decompressed(path) as file:
        for position, line in enumerate(filter(bytes.strip, file), start=1):
            if (values := parsed_line(line)) is not None:
                rows[values.pop(prefix + ROW_NUMBER, position)] = values
            elif line.endswith(b"\n") and b"\0" not in line:  # any other was torn by a kill
                raise InvalidRequestError(f"{path}, line {position}: no job wrote that line")
    ordered = [rows[number] for number in sorted(rows)]
    names = dict.fromkeys(name for row in ordered for name in row)
    return pandas.DataFrame({name: _column(pandas, (row.get(name) for row in ordered)) for name in names})


def _column(pandas: Any, given: Iterable[Any]) -> Any:
    """pandas would make floats of whole numbers that have a gap among them, and round the long ones."""
    values = list(given)
    kinds = set(map(type, values))
    return pandas.Series(values, dtype=object if int in kinds and len(kinds) > 1 else None)


def _from_parquet(pandas: Any, path: Path) -> Any:
    with path.open("rb") as file:
        table = import_extra("pyarrow.parquet", "reading Parquet").read_table(file)
    frame = table.to_pandas(integer_object_nulls=True)
    for field in table.schema:
        if (decode := json_decoder(field)) and field.name in frame:
            frame[field.name] = _column(pandas, map(decode, table[field.name].to_pylist())).set_axis(frame.index)
    return frame


def _from_csv(pandas: Any, path: Path) -> Any:
    with open_decompressed(path) as file:
        frame = pandas.read_csv(file, sep=DELIMITERS[plain_suffix(path)], dtype=str, keep_default_na=False)
    return frame.map(original_text).rename(columns=original_text)
