"""The `framework-infer` command. Results go to stdout, everything else to stderr."""

import io
import os
import sys
import warnings
from typing import Any

import typer

from framework.apps.cli.backends import backends
from framework.apps.cli.batch import batch
from framework.apps.cli.bench import bench
from framework.apps.cli.chat import chat
from framework.apps.cli.check import check
from framework.apps.cli.compare import compare
from framework.apps.cli.pooling import classify, embed
from framework.apps.cli.run import run
from framework.apps.cli.score import score
from framework.apps.cli.terminal import guard_stderr
from framework.contract.errors import (
    InferError,
    InvalidRequestError,
    LoadError,
    UnsupportedError,
    escape_controls,
    one_line,
)
from framework.pipeline.loading.failures import is_disk_full
from framework.plugins.discovery import installed_plugins

_FAILED, _MISTAKE, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def _new_app(**settings: Any) -> typer.Typer:
    # Plain help, because importing rich would double the time it takes.
    return typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, **settings)


def _commands_of(hook: Any) -> tuple[typer.Typer, set[str]]:
    app = _new_app()
    hook.register_commands(app=app)
    return app, set(typer.main.get_group(app).commands)  # built now, so that a bad signature counts against its plugin


def build_app() -> typer.Typer:
    app = _new_app(
        help="One interface to LLM inference engines.", context_settings={"help_option_names": ["-h", "--help"]}
    )
    own = (run, chat, batch, score, embed, classify, compare, check, bench, backends)
    for command in own:
        app.command()(command)
    plugins, taken = installed_plugins(), {command.__name__ for command in own}
    for plugin, (commands, names) in plugins.collect(_commands_of):
        if clashes := names & taken:
            plugins.report(plugin, f"the command name {min(clashes)!r} is taken")
        elif names:
            taken |= names
            app.add_typer(commands)
    return app


def main() -> int:
    guard_stderr()
    warnings.filterwarnings("ignore", "Not enough free disk space")  # the download then fails, with one line
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a character that the model writes
    try:
        status = build_app()(sys.argv[1:] or ["--help"], prog_name="framework-infer", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except (InvalidRequestError, UnsupportedError, LoadError) as error:
        return _complain(one_line(error), _MISTAKE)
    except InferError as error:
        return _complain(one_line(error), _FAILED)
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except OSError as error:
        if not (isinstance(error, BrokenPipeError) or is_disk_full(error)):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try the write again at exit
        return _complain("cannot write: the disk is full", _FAILED) if is_disk_full(error) else _PIPE_CLOSED
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors have no public base class
            raise
        return _complain(" ".join(error.format_message().split()), _MISTAKE)


def _complain(message: str, status: int) -> int:
    print(f"error: {escape_controls(message)}", file=sys.stderr)
    return status
