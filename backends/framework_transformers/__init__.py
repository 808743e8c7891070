"""The transformers backend's entry point. It imports nothing heavy."""

from collections.abc import Callable

from framework import Backend, Capabilities, hookimpl

__all__: list[str] = []

CAPABILITIES = Capabilities.steered(
    "images", "adapter", "return_hidden_states", "return_sampling_mask", "activations", "steering", "prompt_embeds"
)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="transformers",
            engine="framework_transformers.engine:TransformersEngine",
            summary="Any language model that transformers loads, or one already in memory",
            capabilities=CAPABILITIES,
            auto_priority=0,
        )
    )
