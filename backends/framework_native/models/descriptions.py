"""Each bundled family of models, as a short description of the one decoder."""

from dataclasses import replace

from framework_native.models.architecture import Architecture, Experts, TensorNames
from framework_native.models.families import describe_settings
from framework_native.models.rope import read_rope
from framework_native.models.rotary import biases_if, read_activation, rotary_decoder, windows_by_layer_type
from framework_native.models.settings import Settings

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


def llama(settings: Settings, max_model_len: int | None) -> Architecture:
    biases = biases_if(settings, "attention_bias", "qkv", "attention_out") | biases_if(settings, "mlp_bias", "mlp")
    return replace(rotary_decoder(settings, max_model_len), biases=biases)


def mistral(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = rotary_decoder(settings, max_model_len)
    return replace(decoder, windows=[settings.take("sliding_window", None)] * decoder.layers)


def qwen2(settings: Settings, max_model_len: int | None) -> Architecture:
    return replace(rotary_decoder(settings, max_model_len), biases={"qkv"}, windows=windows_by_layer_type(settings))


def _with_normed_heads(decoder: Architecture) -> Architecture:
    return replace(decoder, names=replace(decoder.names, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"))


def qwen3(settings: Settings, max_model_len: int | None) -> Architecture:
    return replace(
        _with_normed_heads(rotary_decoder(settings, max_model_len)),
        biases=biases_if(settings, "attention_bias", "qkv", "attention_out"),
        windows=windows_by_layer_type(settings),
    )


def _experts(settings: Settings, size: int, normalised: bool, layers: set[int]) -> Experts:
    count = settings.take("num_experts", None) or settings.take("num_local_experts")
    settings.expect("num_local_experts", count)
    if not 1 <= (chosen := settings.take("num_experts_per_tok")) <= count:
        settings.refuse("num_experts_per_tok", chosen)
    return Experts(count=count, chosen=chosen, size=size, normalised=normalised, layers=layers)


def qwen3_moe(settings: Settings, max_model_len: int | None) -> Architecture:
    for name in ("use_sliding_window", "max_window_layers"):  # transformers gives every layer `sliding_window`
        settings.take(name, None)
    decoder = _with_normed_heads(mistral(settings, max_model_len))
    step, plain = settings.take("decoder_sparse_step"), settings.take("mlp_only_layers", [])
    layers = set(range(step - 1, decoder.layers, step)) - set(plain)
    return replace(
        decoder,
        biases=biases_if(settings, "attention_bias", "qkv", "attention_out"),
        experts=_experts(settings, settings.take("moe_intermediate_size"), settings.take("norm_topk_prob"), layers),
    )


def mixtral(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = mistral(settings, max_model_len)
    saved = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    return replace(
        decoder,
        names=replace(decoder.names, renames=tuple((rf"\b{old}\b", new) for old, new in saved.items())),
        experts=_experts(settings, decoder.mlp_size, True, set(range(decoder.layers))),
    )


def phi3(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = rotary_decoder(settings, max_model_len, partial_rope=True)
    for name in ("full_attn_mod", "interpolate_factor"):  # Phi-4-mini has them
        settings.expect(name, 1)
    return replace(
        decoder,
        names=replace(decoder.names, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",), fused_gate=True),
        windows=[settings.take("sliding_window", None)] * decoder.layers,
    )


def gemma2(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.give("hidden_act", settings.take("hidden_activation"))  # transformers ignores a saved hidden_act
    settings.take("sliding_window_size", None)  # and this
    decoder = rotary_decoder(settings, max_model_len)
    return replace(
        decoder,
        names=replace(
            decoder.names,
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
        biases=biases_if(settings, "attention_bias", "qkv", "attention_out"),
        windows=windows_by_layer_type(settings),
        attention_scales=[settings.take("query_pre_attn_scalar") ** -0.5] * decoder.layers,
        attention_softcap=settings.take("attn_logit_softcapping", None),
        logit_softcap=settings.take("final_logit_softcapping", None),
        embedding_scale=decoder.hidden_size**0.5,
        norm_offset=1.0,
    )


def gemma3_text(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.expect("attn_logit_softcapping", None)  # transformers would ignore it
    ropes = Settings(settings.take("rope_parameters"), "rope_parameters.")
    settings.give("rope_parameters", ropes.take("full_attention"))
    decoder = _with_normed_heads(gemma2(settings, max_model_len))
    local = Settings({"rope_parameters": ropes.take("sliding_attention")})
    window_rope, context = read_rope(local, decoder.head_dim, decoder.context, max_model_len)
    ropes.refuse_unread()
    return replace(decoder, window_rope=window_rope, context=min(context, decoder.context))


def gpt2(settings: Settings, max_model_len: int | None) -> Architecture:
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
        activation=read_activation(settings, "activation_function"),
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
    inner.expect("final_logit_softcapping", None)  # transformers would ignore it here
    decoder = describe_settings(inner, max_model_len)
    settings.expect("quantization_config", None)
    tied_head = settings.take("tie_word_embeddings", False)
    settings.take_rest()
    renames = ((rf"^(model\.)?{text}\.", ""), *decoder.names.renames)
    names = replace(decoder.names, renames=renames, vision=rf"(model\.)?({vision})\.")
    return replace(decoder, names=names, tied_head=tied_head, takes_images=True)


def idefics3(settings: Settings, max_model_len: int | None) -> Architecture:
    return _text_decoder(settings, max_model_len, "text_model", "vision_model|connector")


def llava(settings: Settings, max_model_len: int | None) -> Architecture:
    return _text_decoder(settings, max_model_len, "language_model", "vision_tower|multi_modal_projector")


def gemma3(settings: Settings, max_model_len: int | None) -> Architecture:
    """As text alone: its image tokens attend to each other in both directions."""
    return replace(llava(settings, max_model_len), takes_images=False)
