"""The entry point of the backends that speak to a server. It imports nothing heavy."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from framework import Backend, hookimpl
from framework_remote import capabilities
from framework_remote.capabilities import vllm_capabilities

if TYPE_CHECKING:
    from framework import InferEngine

__all__ = ["connect_vllm", "vllm_capabilities"]


def connect_vllm(model: Any, /, **options: Any) -> "InferEngine":
    """An engine on the vLLM server at `base_url`."""
    return cast("InferEngine", pkgutil.resolve_name("framework_remote.engine:vllm_engine")(model, **options))


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="openai",
            engine="framework_remote.engine:openai_engine",
            summary="Any OpenAI-compatible server: hosted APIs, llama.cpp, Ollama, LMDeploy, trtllm-serve",
            capabilities=capabilities.OPENAI,
            variants={"llama.cpp": capabilities.LLAMA_CPP},
        )
    )
    register(
        Backend(
            name="anthropic",
            engine="framework_remote.engine:anthropic_engine",
            summary="Anthropic's Messages API, or any server that has it",
            capabilities=capabilities.ANTHROPIC,
        )
    )
    register(
        Backend(
            name="sglang",
            engine="framework_remote.engine:sglang_engine",
            summary="An SGLang server, through its native /generate",
            capabilities=capabilities.SGLANG,
        )
    )
    register(
        Backend(
            name="tgi",
            engine="framework_remote.engine:tgi_engine",
            summary="A Text Generation Inference server",
            capabilities=capabilities.TGI,
        )
    )
