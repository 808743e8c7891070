"""Any backend as a model for lm-evaluation-harness. Importing this imports nothing heavy."""

from typing import TYPE_CHECKING, Any

from framework import hookimpl
from framework_lm_eval.loading import model_class

if TYPE_CHECKING:
    import typer

    from framework_lm_eval.model import FrameworkLM

__all__ = ["FrameworkLM"]


def __getattr__(name: str) -> Any:
    """Importing the class also registers it with lm-eval, as "framework-infer"."""
    if name != "FrameworkLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return model_class()


@hookimpl
def register_commands(app: "typer.Typer") -> None:
    from framework_lm_eval.command import lm_eval

    passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command("lm-eval", context_settings=passed_on, add_help_option=False)(lm_eval)
