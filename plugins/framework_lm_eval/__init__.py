"""Any backend as a model for lm-evaluation-harness. Importing this imports nothing heavy."""

import importlib.util
from typing import TYPE_CHECKING, Any

from framework import hookimpl

if TYPE_CHECKING:
    import typer

    from framework_lm_eval.model import FrameworkLM

__all__ = ["FrameworkLM"]


def __getattr__(name: str) -> Any:
    """Importing the class also registers it with lm-eval, as "framework-infer"."""
    if name != "FrameworkLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("lm_eval") is None:
        from framework.backend import missing_extra

        raise missing_extra("lm-eval", "lm-eval")
    from framework_lm_eval.model import FrameworkLM

    return FrameworkLM


@hookimpl
def register_commands(app: "typer.Typer") -> None:
    from framework_lm_eval.command import lm_eval

    passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command("lm-eval", context_settings=passed_on, add_help_option=False)(lm_eval)
