"""`framework-infer lm-eval`. lm-eval's own command has no way to find a model from another package."""

import sys

import typer

from framework_lm_eval.loading import model_class

_SUBCOMMANDS = ("run", "ls", "validate")


def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness on any backend. It takes lm-eval's own arguments."""
    name = model_class().NAME
    from lm_eval.__main__ import cli_evaluate

    given = context.args or ["--help"]
    subcommand, *rest = given if given[0] in _SUBCOMMANDS else ["run", *given]
    # Later flags win. lm-eval's default device is the first GPU, even on a machine with none.
    defaults = ["--model", name, "--device", "auto"] if subcommand == "run" else []
    before, sys.argv = sys.argv, ["lm-eval", subcommand, *defaults, *rest]
    try:
        cli_evaluate()
    finally:
        sys.argv = before
