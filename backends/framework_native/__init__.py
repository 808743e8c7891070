"""The native engine's entry point. It imports nothing heavy."""

from collections.abc import Callable

from framework import Backend, Capabilities, hookimpl

CAPABILITIES = Capabilities.steered("images", "adapter", "return_hidden_states")


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="native",
            engine="framework_native.engine:NativeEngine",
            summary="Llama, Mistral, Qwen2, Qwen3 and GPT-2 on CPUs and NVIDIA GPUs; repeats to the last bit",
            capabilities=CAPABILITIES,
            auto_priority=100,
            copies_weights=True,
        )
    )
