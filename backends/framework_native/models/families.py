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


def _text_decoder(settings: Settings, max_model_len: int | None, text: str, vision: str) -> Architecture:
    """Of an image-text model. The other outer settings are its vision side's, which transformers runs."""
    inner = Settings(settings.take("text_config"), "text_config.")
    for name in ("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha"):  # SmolVLM's, which nothing reads
        inner.take(name, None)
    decoder = _describe(inner, max_model_len)
    settings.expect("quantization_config", None)
    tied_head = settings.take("tie_word_embeddings", False)
    settings.take_rest()
    renames = ((rf"^(model\.)?{text}\.", ""), *decoder.names.renames)
    names = replace(decoder.names, renames=renames, vision=rf"(model\.)?({vision})\.")
    return replace(decoder, names=names, tied_head=tied_head, takes_images=True)


def _idefics3(settings: Settings, max_model_len: int | None) -> Architecture:
    return _text_decoder(settings, max_model_len, "text_model", "vision_model|connector")


def _llava(settings: Settings, max_model_len: int | None) -> Architecture:
    return _text_decoder(settings, max_model_len, "language_model", "vision_tower|multi_modal_projector")


FAMILIES: Mapping[str, Callable[[Settings, int | None], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt2": _gpt2,
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "llava": _llava,
}


def describe(checkpoint: Checkpoint, options: LocalOptions) -> Architecture:
    """Raises UnsupportedError for anything in the config that the decoder does not implement."""
    _family(checkpoint.raw_config.get("model_type"))  # before transformers is asked, which may not know the type
    if options.trust_remote_code and "AutoModelForCausalLM" in checkpoint.raw_config.get("auto_map", {}):
        raise UnsupportedError("it cannot run a model's own code")
    return describe_config(checkpoint.config(), options)


def describe_config(config: Any, options: LocalOptions) -> Architecture:
    return _describe(Settings(config.to_dict()), options.max_model_len)


def _family(model_type: Any) -> Callable[[Settings, int | None], Architecture]:
    if str(model_type) not in FAMILIES:
        raise UnsupportedError(f"it runs {', '.join(FAMILIES)}, and this model's type is {str(model_type)!r}")
    return FAMILIES[model_type]


def _describe(settings: Settings, max_model_len: int | None) -> Architecture:
    family = _family(settings.take("model_type"))
    settings.expect("is_causal", True)
    architecture = family(settings, max_model_len)
    settings.refuse_unread()
    return architecture
