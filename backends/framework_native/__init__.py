"""The native engine's entry point. It imports nothing heavy."""

from collections.abc import Callable

from framework import Backend, Capabilities, hookimpl
from framework_native.family import Family

__all__ = ["Family"]

CAPABILITIES = Capabilities.steered(
    "images",
    "adapter",
    "return_hidden_states",
    "return_sampling_mask",
    "return_routed_experts",
    "activations",
    "steering",
    "prompt_embeds",
)


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="native",
            engine="framework_native.engine:NativeEngine",
            summary="Llama, Qwen, Mistral, Gemma, LFM2 and more on CPUs and NVIDIA GPUs; repeats to the last bit",
            capabilities=CAPABILITIES,
            auto_priority=100,
            copies_weights=True,
        )
    )


@hookimpl
def register_families(register: Callable[[Family], None]) -> None:
    text = (
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "gemma2",
        "gemma3_text",
        "phi3",
        "gpt2",
        "lfm2",
    )
    for model_type in (*text, "gemma3", "llava", "idefics3", "smolvlm"):
        function = "idefics3" if model_type == "smolvlm" else model_type
        register(Family(model_type=model_type, describe=f"framework_native.models.descriptions:{function}"))
    for model_type in (
        "qwen3_5",
        "qwen3_5_text",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "qwen3_next",
        "granitemoehybrid",
        "nemotron_h",
    ):
        function = "qwen3_5" if model_type == "qwen3_5_moe" else model_type
        register(Family(model_type=model_type, describe=f"framework_native.models.hybrids:{function}"))
    by_module = {
        "variants": ("olmo2", "olmo3", "smollm3", "granite", "ministral3", "mistral3", "gpt_neox"),
        "mixtures": ("gpt_oss", "olmoe", "qwen2_moe", "glm4_moe", "deepseek_v3"),
        "gemma4": ("gemma4", "gemma4_text"),
        "qwen_vl": ("qwen2_5_vl", "qwen3_vl"),
    }
    for module, model_types in by_module.items():
        for model_type in model_types:
            register(Family(model_type=model_type, describe=f"framework_native.models.{module}:{model_type}"))
