"""`framework-infer backends`"""

from framework.capabilities import NEUTRAL_VALUES, Capabilities
from framework.plugins import installed_plugins
from framework.registry import installed_backends


def backends() -> None:
    """List the backends and what each supports.

    Also says why any plugin failed to load.
    """
    found = installed_backends()
    _print_table([[name, backend.summary] for name, backend in found.items()])
    print()
    support = [[option, *(_support(each.capabilities, option) for each in found.values())] for option in NEUTRAL_VALUES]
    _print_table([["option", *found], *support])
    if problems := installed_plugins().problems:
        print("\nPlugins that failed to load:")
        _print_table([[plugin, problem] for plugin, problem in problems])


def _support(capabilities: Capabilities, option: str) -> str:
    return "yes" if option in capabilities.exact else "inexact" if option in capabilities.inexact else "no"


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
