"""The entry point of the backends that speak to a server. It imports nothing heavy."""

from collections.abc import Callable

from framework import Backend, hookimpl
from framework_remote import capabilities

__all__: list[str] = []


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
