"""The decoder that most families are a small change to, and the settings that several of them share."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework_native.kernels.operations import Activation
from framework_native.models.architecture import Architecture, TensorNames
from framework_native.models.rope import read_rope
from framework_native.models.settings import Settings

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

_LLAMA_NAMES = TensorNames(
    prefix="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
    buffers=("rotary_emb.inv_freq",),
)


def read_activation(settings: Settings, name: str) -> Activation:
    value = settings.take(name)
    if value not in _ACTIVATIONS:
        settings.refuse(name, value)
    return _ACTIVATIONS[value]


def biases_if(settings: Settings, name: str, *modules: str) -> set[Any]:
    return set(modules) if settings.take(name, False) else set()


def rotary_decoder(settings: Settings, max_model_len: int | None, partial_rope: bool = False) -> Architecture:
    """Llama, with no biases and no windows."""
    layers, hidden_size = settings.take("num_hidden_layers"), settings.take("hidden_size")
    heads = settings.take("num_attention_heads")
    head_dim = settings.take("head_dim", hidden_size // heads)
    rope, context = read_rope(settings, head_dim, settings.take("max_position_embeddings"), max_model_len, partial_rope)
    return Architecture(
        names=_LLAMA_NAMES,
        vocab_size=settings.take("vocab_size"),
        context=context,
        layers=layers,
        hidden_size=hidden_size,
        mlp_size=settings.take("intermediate_size"),
        query_heads=heads,
        kv_heads=settings.take("num_key_value_heads", heads),
        head_dim=head_dim,
        activation=read_activation(settings, "hidden_act"),
        norm_epsilon=settings.take("rms_norm_eps"),
        layer_norm=False,
        biases=set(),
        tied_head=settings.take("tie_word_embeddings", False),
        rope=rope,
        windows=[None] * layers,
        attention_scales=[head_dim**-0.5] * layers,
    )


def windows_by_layer_type(settings: Settings) -> Sequence[int | None]:
    # transformers has turned these into layer_types.
    for name in ("use_sliding_window", "max_window_layers", "sliding_window_pattern"):
        settings.take(name, None)
    windows = {"full_attention": None, "sliding_attention": settings.take("sliding_window", None)}
    kinds = settings.take("layer_types")
    if not set(kinds) <= set(windows) or ("sliding_attention" in kinds and not windows["sliding_attention"]):
        settings.refuse("layer_types", kinds)
    return [windows[kind] for kind in kinds]
