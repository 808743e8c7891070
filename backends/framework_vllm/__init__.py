"""The vLLM backend's entry point. It imports nothing heavy."""

import pkgutil
from collections.abc import Callable
from typing import Any

from framework import Backend, hookimpl
from framework_remote.capabilities import VLLM

__all__: list[str] = []


def _engine(model: Any, /, **options: Any) -> Any:
    in_process = options.get("base_url") is None
    name = "framework_vllm.engine:VLLMEngine" if in_process else "framework_remote.engine:vllm_engine"
    return pkgutil.resolve_name(name)(model, **options)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="vllm",
            engine=_engine,
            summary="vLLM in this process, or with base_url its server",
            capabilities=VLLM,
        )
    )
