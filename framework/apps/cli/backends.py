"""`framework-infer backends`"""

from collections.abc import Iterator, Mapping
from typing import Annotated

import typer

from framework.apps.reporting.display import table
from framework.contract.capabilities import FEATURES, NEUTRAL_VALUES, Capabilities
from framework.plugins.discovery import installed_plugins
from framework.plugins.registry import installed_backends


def backends(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print only the capabilities, as Markdown.")] = False,
) -> None:
    """List the backends and what each supports.

    Also says why any plugin failed to load.
    """
    found = installed_backends()
    columns: dict[str, Capabilities] = {}
    for name, backend in found.items():
        if backend.capabilities != Capabilities():  # one that names none has those of the engine behind it
            columns[name] = backend.capabilities
        columns |= {f"{name} ({variant})": each for variant, each in backend.variants.items()}
    options = [*NEUTRAL_VALUES, *FEATURES]
    support = [
        ["option", *columns],
        *([name, *(_support(each, name) for each in columns.values())] for name in options),
    ]
    notes = [["backend", "option", "is", "because"], *_notes(columns)]
    if markdown:
        print(_markdown(support), _markdown(notes), sep="\n\n")
        return
    print(table([[name, backend.summary] for name, backend in found.items()]), table(support), sep="\n\n")
    print("\nA star means: for some values only.\n", table(notes), sep="\n")
    if problems := installed_plugins().problems:
        print("\nPlugins that failed to load:", table([list(problem) for problem in problems]), sep="\n")


def _support(capabilities: Capabilities, option: str) -> str:
    if option in capabilities.exact:
        return "yes*" if any(caveat.option == option for caveat in capabilities.caveats) else "yes"
    return "inexact" if option in capabilities.inexact else "no"


def _notes(columns: Mapping[str, Capabilities]) -> Iterator[list[str]]:
    for name, capabilities in columns.items():
        for option, reason in capabilities.inexact.items():
            yield [name, option, "inexact", reason]
        for caveat in capabilities.caveats:
            yield [name, caveat.option, "refused*" if caveat.refused else "inexact*", caveat.reason]


def _markdown(rows: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(row).replace("*", r"\*") + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])
