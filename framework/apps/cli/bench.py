"""`framework-infer bench`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from framework.apps.cli.flags import with_engine_flags
from framework.apps.cli.setup import Setup


@with_engine_flags
def bench(
    setup: Setup,
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORKLOAD]...", help="decode, prefill, batch, long, chat, eval or edit. None runs all."
        ),
    ] = None,
    chat_data: Annotated[Path | None, typer.Option(metavar="FILE", help="MT-Bench's questions, for chat.")] = None,
    eval_data: Annotated[Path | None, typer.Option(metavar="FILE", help="GSM8K's problems, for eval.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each workload.")] = 3,
    shorten: Annotated[int, typer.Option(min=1, help="Divides the workloads' sizes, for a quick look.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Measure throughput, latency and memory.

    Exits with 1 if a workload failed, if one that you named could not run, or if none could.
    """
    from framework.apps.bench.session import benchmark, select
    from framework.apps.bench.texts import Texts
    from framework.apps.reporting.records import ascii_json

    texts = Texts.read(chat_data, eval_data)
    report = benchmark(
        setup.load,
        select(workloads or (), texts),
        texts,
        rounds=rounds,
        shorten=shorten,
        on_start=lambda name: print(f"running {name}", file=sys.stderr, flush=True),
    )
    print(ascii_json(report) if as_json else report)
    if report.failed or not report.workloads or (workloads and report.skipped):
        raise typer.Exit(1)
