"""The vLLM backend's entry point. It imports nothing heavy."""

import pkgutil
from collections.abc import Callable
from typing import Any

from framework import Backend, hookimpl
from framework_remote import connect_vllm, vllm_capabilities

__all__: list[str] = []


def _engine(model: Any, /, **options: Any) -> Any:
    if options.get("base_url") is not None:
        return connect_vllm(model, **options)
    return pkgutil.resolve_name("framework_vllm.engine:VLLMEngine")(model, **options)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="vllm",
            engine=_engine,
            summary="vLLM in this process, or with base_url its server",
            capabilities=vllm_capabilities(),
        )
    )
