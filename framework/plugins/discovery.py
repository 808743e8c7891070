"""Finding plugins, and calling each on its own so that a broken one harms no other."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

import pluggy

from framework.contract.errors import one_line
from framework.plugins import hooks

Collected = TypeVar("Collected")

_OWN_DISTRIBUTION = "framework-infer"


@dataclass(frozen=True)
class Plugin:
    name: str
    manager: pluggy.PluginManager  # one each, since a manager stops a hook call at the first plugin that raises


class Plugins:
    def __init__(self, points: list[EntryPoint]) -> None:
        self.problems: list[tuple[str, str]] = []  # a plugin's name, and what went wrong
        self._loaded: list[Plugin] = []
        for point in points:
            manager = pluggy.PluginManager(hooks.GROUP)
            manager.add_hookspecs(hooks)
            try:
                manager.register(point.load(), name=point.name)
                manager.check_pending()
            except (Exception, SystemExit) as error:
                self.report(point.name, one_line(error))
            else:
                self._loaded.append(Plugin(point.name, manager))

    def report(self, plugin: str, problem: str) -> None:
        if (plugin, problem) not in self.problems:
            self.problems.append((plugin, problem))

    def collect(self, call: Callable[[Any], Collected]) -> Iterator[tuple[str, Collected]]:
        """Yields each plugin's name with `call(its hooks)`, and reports those for which that raises."""
        for plugin in self._loaded:
            try:
                collected = call(plugin.manager.hook)
            except (Exception, SystemExit) as error:
                self.report(plugin.name, one_line(error))
            else:
                yield plugin.name, collected


@functools.cache
def installed_plugins() -> Plugins:
    def bundled_first(point: EntryPoint) -> tuple[bool, str]:
        return point.dist is None or point.dist.name != _OWN_DISTRIBUTION, point.name

    return Plugins(sorted(entry_points(group=hooks.GROUP), key=bundled_first))


def registered(hook_name: str, kind: type[Collected]) -> list[Collected]:
    """What the installed plugins register through a hook, bundled ones first. A plugin that fails is reported."""
    return [each for _, each in registered_by_plugin(hook_name, kind)]


def registered_by_plugin(hook_name: str, kind: type[Collected]) -> list[tuple[str, Collected]]:

    def gather(hook: Any) -> list[Collected]:
        found: list[Collected] = []
        getattr(hook, hook_name)(register=found.append)
        for each in found:
            if not isinstance(each, kind):
                raise TypeError(f"register takes a {kind.__name__}, not {each!r:.60}")
        return found

    return [(plugin, each) for plugin, found in installed_plugins().collect(gather) for each in found]
