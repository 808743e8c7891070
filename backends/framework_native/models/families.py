"""Each family of models, as a short description of the one decoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from framework import UnsupportedError
from framework.backend import Checkpoint, LocalOptions
from framework_native.kernels.interface import Activation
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

_GPT2_NAMES = TensorNames(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)


def _activation(settings: Settings, name: str) -> Activation:
    value = settings.take(name)
    if value not in _ACTIVATIONS:
        settings.refuse(name, value)
    return _ACTIVATIONS[value]


def _biases_if(settings: Settings, name: str, *modules: str) -> set[Any]:
    return set(modules) if settings.take(name, False) else set()


def _rotary_decoder(settings: Settings, max_model_len: int | None) -> Architecture:
    layers, hidden_size = settings.take("num_hidden_layers"), settings.take("hidden_size")
    heads = settings.take("num_attention_heads")
    head_dim = settings.take("head_dim", hidden_size // heads)
    rope, context = read_rope(settings, head_dim, settings.take("max_position_embeddings"), max_model_len)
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
        activation=_activation(settings, "hidden_act"),
        norm_epsilon=settings.take("rms_norm_eps"),
        layer_norm=False,
        biases=set(),
        tied_head=settings.take("tie_word_embeddings", False),
        rope=rope,
        windows=[None] * layers,
        attention_scales=[head_dim**-0.5] * layers,
    )


def _llama(settings: Settings, max_model_len: int | None) -> Architecture:
    biases = _biases_if(settings, "attention_bias", "qkv", "attention_out") | _biases_if(settings, "mlp_bias", "mlp")
    return replace(_rotary_decoder(settings, max_model_len), biases=biases)


def _mistral(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = _rotary_decoder(settings, max_model_len)
    return replace(decoder, windows=[settings.take("sliding_window", None)] * decoder.layers)


def _qwen_windows(settings: Settings) -> Sequence[int | None]:
    for name in ("use_sliding_window", "max_window_layers"):  # transformers has turned these into layer_types
        settings.take(name, None)
    windows = {"full_attention": None, "sliding_attention": settings.take("sliding_window", None)}
    kinds = settings.take("layer_types")
    if not set(kinds) <= set(windows) or ("sliding_attention" in kinds and not windows["sliding_attention"]):
        settings.refuse("layer_types", kinds)
    return [windows[kind] for kind in kinds]


def _qwen2(settings: Settings, max_model_len: int | None) -> Architecture:
    return replace(_rotary_decoder(settings, max_model_len), biases={"qkv"}, windows=_qwen_windows(settings))


def _qwen3(settings: Settings, max_model_len: int | None) -> Architecture:
    return replace(
        _rotary_decoder(settings, max_model_len),
        names=replace(_LLAMA_NAMES, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
        biases=_biases_if(settings, "attention_bias", "qkv", "attention_out"),
        windows=_qwen_windows(settings),
    )


def _gpt2(settings: Settings, max_model_len: int | None) -> Architecture:
    layers, hidden_size, heads = settings.take("n_layer"), settings.take("n_embd"), settings.take("n_head")
    scale = (hidden_size // heads) ** -0.5 if settings.take("scale_attn_weights") else 1.0
    by_layer = settings.take("scale_attn_by_inverse_layer_idx", False)
    settings.take("reorder_and_upcast_attn", False)  # it asks for float32 scores, which these always are
    return Architecture(
        names=_GPT2_NAMES,
        vocab_size=settings.take("vocab_size"),
        context=settings.take("n_positions"),
        layers=layers,
        hidden_size=hidden_size,
        mlp_size=settings.take("n_inner", 4 * hidden_size),
        query_heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        activation=_activation(settings, "activation_function"),
        norm_epsilon=settings.take("layer_norm_epsilon"),
        layer_norm=True,
        biases={"qkv", "attention_out", "mlp"},
        tied_head=settings.take("tie_word_embeddings", True),
        rope=None,
        windows=[None] * layers,
        attention_scales=[scale / (layer + 1) if by_layer else scale for layer in range(layers)],
    )


FAMILIES: Mapping[str, Callable[[Settings, int | None], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt2": _gpt2,
}


def describe(checkpoint: Checkpoint, options: LocalOptions) -> Architecture:
    """Raises UnsupportedError for anything in the config that the decoder does not implement."""
    model_type = str(checkpoint.raw_config.get("model_type"))
    if model_type not in FAMILIES:
        raise UnsupportedError(f"it runs {', '.join(FAMILIES)}, and this model's type is {model_type!r}")
    if options.trust_remote_code and "AutoModelForCausalLM" in checkpoint.raw_config.get("auto_map", {}):
        raise UnsupportedError("it cannot run a model's own code")
    settings = Settings(checkpoint.config().to_dict())
    settings.expect("is_causal", True)
    architecture = FAMILIES[model_type](settings, options.max_model_len)
    settings.refuse_unread()
    return architecture
