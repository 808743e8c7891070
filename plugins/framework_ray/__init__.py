"""The ray backend's entry point. It imports nothing heavy."""

from collections.abc import Callable
from typing import Any

from framework import Backend, hookimpl
from framework_ray.capabilities import CAPABILITIES

__all__: list[str] = []


def _engine(model: Any, /, **given: Any) -> Any:
    from importlib.util import find_spec

    from framework.backend import missing_extra

    if find_spec("ray") is None:
        raise missing_extra("the ray backend", "ray")
    from framework_ray.engine import RayEngine

    return RayEngine(model, **given)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    summary = "Replicas of another backend, on one machine or a Ray cluster; it does what that backend does"
    register(Backend(name="ray", engine=_engine, summary=summary, capabilities=CAPABILITIES))
