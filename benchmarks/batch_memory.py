"""A batch job's peak memory on 100,000 rows, beside its peak on 10,000.

    python -m benchmarks.batch_memory

The engine answers at once and loads no torch, so nearly all that is measured is the job's own. Each job is stopped
half way and resumed, in a process of its own. CSV is written as CSV, and Parquet and Arrow as Parquet.
"""

import argparse
import asyncio
import csv
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.timing import (
    add_counts,
    run_command,
    timed,
)
from framework import BaseInferEngine, ChatCompletionResponse, run_batch

OUTPUTS = {"jsonl": "jsonl", "csv": "csv", "parquet": "parquet", "arrow": "parquet", "json": "jsonl.gz"}  # by input
FORMATS = ("jsonl", "csv", "parquet", "arrow")
ALLOWED_RATIO = 1.2


class Instant(BaseInferEngine):
    def fingerprint(self) -> dict[str, str]:
        return {"model": "instant"}

    def infer(self, infer_requests: Any, request_config: Any = None, metrics: Any = None, **_: Any) -> Any:
        return [asyncio.run(self.infer_async(request, request_config)) for request in infer_requests]

    async def infer_async(self, infer_request: Any, request_config: Any = None, **_: Any) -> Any:
        choice = {"message": {"content": f"The seed was {request_config.seed}. " * 8}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 64, "completion_tokens": 64, "total_tokens": 128}
        return ChatCompletionResponse.model_validate({"model": "instant", "choices": [choice], "usage": usage})


def write_input(path: Path, count: int) -> None:
    rows = [{"id": number, "question": f"What is {number} times {number + 7}? " * 8} for number in range(count)]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        import pyarrow

        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=1000)  # as the datasets library does
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def run_here(source: Path, count: int) -> None:
    output = source.with_name(f"{source.name}.out.{OUTPUTS[source.suffix[1:]]}")
    job = functools.partial(run_batch, Instant(), source, output, {"seed": 0}, field="question", use_tqdm=False)
    both = timed(lambda: [job(limit=limit) for limit in (count // 2, None)])
    assert (both.result[-1].rows, both.result[-1].failed) == (count, 0)
    # Not getrusage, whose peak starts from the parent's.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(int(peak_kib) * 1024 / 1e6, both.cpu_seconds)


def measure(folder: Path, kind: str, count: int) -> tuple[float, float]:
    """Peak MB, and CPU seconds."""
    write_input(source := folder / f"{count}.{kind}", count)
    command = [sys.executable, "-m", "benchmarks.batch_memory", "--rows", str(count), "--run", str(source)]
    megabytes, seconds = map(float, subprocess.check_output(command).split())
    return megabytes, seconds


def run(given: argparse.Namespace) -> None:
    if given.run:
        return run_here(given.run, given.rows)
    ratios = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        sizes = (given.rows // 10, given.rows)
        runs = {kind: [pool.submit(measure, Path(folder), kind, size) for size in sizes] for kind in given.formats}
        for kind, both in runs.items():
            (small, _), (large, seconds) = (each.result() for each in both)
            ratios.append(large / small)
            cost = f"{seconds / given.rows * 1e6:.0f} microseconds of CPU a row"
            print(f"{kind:8} {small:.1f} MB, and {large:.1f} MB on ten times the rows: {ratios[-1]:.2f}x; {cost}")
    if max(ratios) > ALLOWED_RATIO:
        raise BenchmarkError(f"memory grew by more than {ALLOWED_RATIO} times")


def main() -> None:
    parser = argparse.ArgumentParser(description="A batch job's peak memory, on a file and on one a tenth as long.")
    parser.add_argument("--formats", nargs="+", choices=OUTPUTS, default=FORMATS)
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    add_counts(parser, rows=100_000)
    run_command(parser, run)


if __name__ == "__main__":
    main()
