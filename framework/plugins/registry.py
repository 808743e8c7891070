"""The installed backends."""

from framework.plugins.discovery import installed_plugins, registered_by_plugin
from framework.plugins.hooks import Backend


def installed_backends() -> dict[str, Backend]:
    backends: dict[str, Backend] = {}
    for plugin, backend in registered_by_plugin("register_backends", Backend):
        if backend.name in backends or backend.name == "auto":
            installed_plugins().report(plugin, f"the backend name {backend.name!r} is taken")
        else:
            backends[backend.name] = backend
    return backends


def list_backends() -> list[str]:
    """The names that `load_engine` takes as `backend`, besides "auto"."""
    return list(installed_backends())


def backends_honouring(option: str) -> list[str]:
    return [name for name, backend in installed_backends().items() if backend.capabilities.honours(option)]
