"""`framework-infer compare`"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import framework
from framework.apps.cli import jobs
from framework.apps.cli.flags import with_sampling_flags
from framework.apps.cli.setup import Setup
from framework.contract.errors import InferError, InvalidRequestError

_BUILT_IN_PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that reverses a string.",
    "A train travels 180 km in 2.5 hours. What is its average speed?",
    "Translate into French: “The café opens at 7:30.” ☕",
)
_SIDE_HELP = "For engine {} alone: model, backend, an engine option or a sampling field. Repeatable."


@with_sampling_flags
def compare(
    setup: Setup,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Unset takes a few.")] = None,
    settings_a: Annotated[
        list[str] | None, typer.Option("-a", metavar="NAME=VALUE", help=_SIDE_HELP.format("A"))
    ] = None,
    settings_b: Annotated[
        list[str] | None, typer.Option("-b", metavar="NAME=VALUE", help=_SIDE_HELP.format("B"))
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Prompts, in any format that batch reads.")
    ] = None,
    field: Annotated[str | None, typer.Option(help="The column that holds the user's message.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, max=1000, help="Only the first rows.")] = None,
    quoting: jobs.Quoting = "auto",
    raw: Annotated[bool, typer.Option("--raw", help="Continue each text, with no chat template.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(help="How far rounding may move a logprob. Unset follows the dtypes.")
    ] = None,
    accept: Annotated[str, typer.Option(metavar="VERDICTS", help="Those that exit with 0.")] = "identical,rounding",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")] = False,
    page: Annotated[Path | None, typer.Option("--html", help="Also write a page with coloured tokens.")] = None,
) -> None:
    """Find where two engines, or two sets of options, part and why.

    Answers are greedy and 64 tokens long unless set otherwise. Exits with 1 if a verdict is not accepted.
    """
    from framework.apps.cli.prompt_files import read_prompts
    from framework.apps.cli.sides import two_sides
    from framework.apps.comparison.contender import settle_config
    from framework.apps.comparison.pairing import MAX_PROMPTS, checked_requests, checked_verdicts
    from framework.apps.reporting.records import ascii_json
    from framework.apps.reporting.rounding import tolerance_for

    # Everything that can be checked is, before two models are loaded.
    a, b = two_sides(setup, settings_a, settings_b)
    configs = settle_config(a.config), settle_config(b.config)
    accepted = checked_verdicts(name.strip() for name in accept.split(","))
    if tolerance is not None:
        tolerance_for(tolerance)
    if source is not None and prompts:
        raise InvalidRequestError("give prompts as arguments or with --input, not both")
    if source is None and (field is not None or limit is not None):
        raise InvalidRequestError("--field and --limit apply only with --input")
    given = checked_requests(
        read_prompts(source, field, limit, MAX_PROMPTS, quoting) if source else prompts or _BUILT_IN_PROMPTS
    )
    requests = [framework.InferRequest(prompt=each) if raw and isinstance(each, str) else each for each in given]
    if page is not None:
        _require_writable(page, source)

    with contextlib.ExitStack() as stack:
        first = stack.enter_context(a.load())
        one_engine = (a.model, a.backend, a.options) == (b.model, b.backend, b.options)
        second = first if one_engine else stack.enter_context(b.load())
        comparison = framework.compare(
            first, second, requests, *configs, tolerance=tolerance, accept=accepted, use_tqdm=sys.stderr.isatty()
        )
    try:
        print(ascii_json(comparison) if as_json else comparison, flush=True)
    finally:  # a closed pipe does not cost the page, nor a full disk the table
        if page is not None:
            _write(page, comparison.html())
    if not comparison.ok:
        raise typer.Exit(1)


def _require_writable(page: Path, source: Path | None) -> None:
    try:
        if page.exists() and not page.is_file():
            raise InvalidRequestError(f"cannot write {page}: it is not a plain file")
        if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
            raise InvalidRequestError(f"cannot write {page}: its folder is missing or read-only")
        if source is not None and page.exists() and page.samefile(source):
            raise InvalidRequestError(f"--html would overwrite the input, {source}")
    except OSError as error:
        raise InvalidRequestError(f"cannot write {page}: {error.strerror}") from None


def _write(page: Path, html: str) -> None:
    """An earlier page stays whole if this one cannot be written."""
    target = page.resolve()
    partial = target.with_name(f".compare-{os.getpid()}.partial")
    try:
        partial.write_text(html, encoding="utf-8")
        partial.replace(target)
    except OSError as error:
        raise InferError(f"cannot write {page}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
