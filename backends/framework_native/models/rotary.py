"""The decoder that most families are a small change to, and the settings that several of them share."""

from collections.abc import Mapping

from framework_native.kernels.operations import Activation
from framework_native.models.architecture import Architecture, PerLayer
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.ends import Embedding, LmHead
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.names import TensorNames
from framework_native.models.rope import read_rope
from framework_native.models.settings import Settings

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}


def read_activation(settings: Settings, name: str) -> Activation:
    value = settings.take(name)
    if value not in _ACTIVATIONS:
        settings.refuse(name, value)
    return _ACTIVATIONS[value]


def rotary_decoder(settings: Settings, max_model_len: int | None, partial_rope: bool = False) -> Architecture:
    """Llama, with no biases and no windows. Each layer is a `SelfAttention` and an `Mlp`."""
    hidden_size, heads = settings.take("hidden_size"), settings.take("num_attention_heads")
    kv_heads, head_dim = settings.take("num_key_value_heads", heads), settings.take("head_dim", hidden_size // heads)
    rope, context = read_rope(settings, head_dim, settings.take("max_position_embeddings"), max_model_len, partial_rope)
    mlp_size, activation = settings.take("intermediate_size"), read_activation(settings, "hidden_act")
    blocks: list[Block] = []
    for layer in range(settings.take("num_hidden_layers")):
        blocks.append(SelfAttention(layer=layer, query_heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rope))
        blocks.append(Mlp(layer=layer, size=mlp_size, activation=activation))
    return Architecture(
        names=TensorNames(prefix="model.", buffers=("rotary_emb.inv_freq",)),
        vocab_size=settings.take("vocab_size"),
        context=context,
        hidden_size=hidden_size,
        norm_epsilon=settings.take("rms_norm_eps"),
        embedding=Embedding(),
        blocks=tuple(blocks),
        head=LmHead(tied=settings.take("tie_word_embeddings", False)),
    )


def read_windows(settings: Settings) -> PerLayer:
    """Each layer's sliding window or None, from `layer_types` and `sliding_window`."""
    # transformers has turned these into layer_types.
    for name in ("use_sliding_window", "max_window_layers", "sliding_window_pattern"):
        settings.take(name, None)
    windows = {"full_attention": None, "sliding_attention": settings.take("sliding_window", None)}
    kinds = settings.take("layer_types")
    if not set(kinds) <= set(windows) or ("sliding_attention" in kinds and not windows["sliding_attention"]):
        settings.refuse("layer_types", kinds)
    return PerLayer(windows[kind] for kind in kinds)
