"""`framework-infer check`"""

import os
import sys
import threading
from typing import Annotated

import typer

import framework
from framework.apps.cli.flags import with_engine_flags
from framework.apps.cli.setup import Setup


@with_engine_flags
def check(
    setup: Setup,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run this check. Repeatable.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave this check out. Repeatable.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="How far rounding may move a logprob. Unset follows the dtype.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that each check may take.")] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    as_list: Annotated[bool, typer.Option("--list", help="List the checks, and run none.")] = False,
) -> None:
    """Test that a backend or a live server keeps the contract.

    Exits with 1 if a check fails.
    """
    from framework.apps.conformance.runner import check_engine, list_checks, require_timeout, select
    from framework.apps.reporting.display import table
    from framework.apps.reporting.records import ascii_json
    from framework.apps.reporting.rounding import tolerance_for

    names = select(only or (), skip or ())
    if as_list:
        print(table([[name, list_checks()[name]] for name in names]))
        return
    require_timeout(timeout)
    if tolerance is not None:
        tolerance_for(tolerance)

    progress = sys.stderr if as_json else sys.stdout
    engine = setup.load()
    try:
        report = check_engine(
            engine,
            only=names,
            tolerance=tolerance,
            timeout=timeout,
            on_result=lambda result: print(result, file=progress, flush=True),
        )
        print(ascii_json(report) if as_json else f"\n{report.summary()}", flush=True)
    finally:
        _close_or_exit(engine, timeout)
    if not report.ok:
        raise typer.Exit(1)


def _close_or_exit(engine: "framework.BaseInferEngine", timeout: float) -> None:
    """An engine that hung in a check may hang here too, and again in Python's exit handlers."""

    def give_up() -> None:
        print(f"error: the engine did not close within {timeout:g} s", file=sys.stderr, flush=True)
        os._exit(1)

    watchdog = threading.Timer(min(timeout, threading.TIMEOUT_MAX), give_up)
    watchdog.start()
    try:
        engine.close()
    finally:
        watchdog.cancel()
