"""Each bundled family of models, as a list of blocks."""

from dataclasses import replace

from framework_native.models.architecture import Architecture, PerLayer
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.ends import Embedding, LmHead
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.blocks.short_conv import ShortConv
from framework_native.models.families import describe_settings
from framework_native.models.names import TensorNames
from framework_native.models.rope import read_rope
from framework_native.models.rotary import read_activation, read_windows, rotary_decoder
from framework_native.models.routing import read_expert_counts, read_sparse_layers, with_experts
from framework_native.models.settings import Settings


def _with_attention_bias(decoder: Architecture, settings: Settings) -> Architecture:
    bias = settings.take("attention_bias", False)
    return decoder.replace_blocks(SelfAttention, qkv_bias=bias, out_bias=bias)


def _with_normed_heads(decoder: Architecture) -> Architecture:
    return decoder.replace_blocks(SelfAttention, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


def llama(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = _with_attention_bias(rotary_decoder(settings, max_model_len), settings)
    return decoder.replace_blocks(Mlp, bias=settings.take("mlp_bias", False))


def mistral(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = rotary_decoder(settings, max_model_len)
    return decoder.replace_blocks(SelfAttention, window=settings.take("sliding_window", None))


def qwen2(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = rotary_decoder(settings, max_model_len)
    return decoder.replace_blocks(SelfAttention, qkv_bias=True, window=read_windows(settings))


def qwen3(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = _with_normed_heads(_with_attention_bias(rotary_decoder(settings, max_model_len), settings))
    return decoder.replace_blocks(SelfAttention, window=read_windows(settings))


def qwen3_moe(settings: Settings, max_model_len: int | None) -> Architecture:
    for name in ("use_sliding_window", "max_window_layers"):  # transformers gives every layer `sliding_window`
        settings.take(name, None)
    decoder = _with_normed_heads(_with_attention_bias(mistral(settings, max_model_len), settings))
    layers = read_sparse_layers(decoder, settings)
    size, normalised = settings.take("moe_intermediate_size"), settings.take("norm_topk_prob")
    return with_experts(decoder, layers, **read_expert_counts(settings), size=size, normalised=normalised)


def mixtral(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = with_experts(mistral(settings, max_model_len), **read_expert_counts(settings), normalised=True)
    saved = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    renames = tuple((rf"\b{old}\b", new) for old, new in saved.items())
    return replace(decoder, names=replace(decoder.names, renames=renames))


def phi3(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = rotary_decoder(settings, max_model_len, partial_rope=True)
    for name in ("full_attn_mod", "interpolate_factor"):  # Phi-4-mini has them
        settings.expect(name, 1)
    window = settings.take("sliding_window", None)
    decoder = decoder.replace_blocks(SelfAttention, qkv=("self_attn.qkv_proj",), window=window)
    return decoder.replace_blocks(Mlp, gate="mlp.gate_up_proj", up="mlp.gate_up_proj")


def gemma2(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.give("hidden_act", settings.take("hidden_activation"))  # transformers ignores a saved hidden_act
    settings.take("sliding_window_size", None)  # and this
    decoder = _with_attention_bias(rotary_decoder(settings, max_model_len), settings)
    decoder = decoder.replace_blocks(
        SelfAttention,
        out_norm="post_attention_layernorm",
        window=read_windows(settings),
        scale=settings.take("query_pre_attn_scalar") ** -0.5,
        softcap=settings.take("attn_logit_softcapping", None),
    )
    return replace(
        decoder.replace_blocks(Mlp, norm="pre_feedforward_layernorm", out_norm="post_feedforward_layernorm"),
        head=replace(decoder.head, softcap=settings.take("final_logit_softcapping", None)),
        embedding_scale=decoder.hidden_size**0.5,
        norm_offset=1.0,
    )


def gemma3_text(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.expect("attn_logit_softcapping", None)  # transformers would ignore it
    ropes = Settings(settings.take("rope_parameters"), "rope_parameters.")
    settings.give("rope_parameters", ropes.take("full_attention"))
    decoder = _with_normed_heads(gemma2(settings, max_model_len))
    attentions = [each for each in decoder.blocks if isinstance(each, SelfAttention)]
    local = Settings({"rope_parameters": ropes.take("sliding_attention")})
    window_rope, context = read_rope(local, attentions[0].head_dim, decoder.context, max_model_len)
    ropes.refuse_unread()
    rope = PerLayer(window_rope if each.window else each.rope for each in attentions)
    return replace(decoder.replace_blocks(SelfAttention, rope=rope), context=min(context, decoder.context))


def gpt2(settings: Settings, max_model_len: int | None) -> Architecture:
    hidden_size, heads = settings.take("n_embd"), settings.take("n_head")
    scale = (hidden_size // heads) ** -0.5 if settings.take("scale_attn_weights") else 1.0
    by_layer = settings.take("scale_attn_by_inverse_layer_idx", False)
    settings.take("reorder_and_upcast_attn", False)  # it asks for float32 scores, which these always are
    mlp_size, activation = settings.take("n_inner", 4 * hidden_size), read_activation(settings, "activation_function")
    blocks: list[Block] = []
    for layer in range(settings.take("n_layer")):
        attention = SelfAttention(
            layer=layer,
            prefix="h.{}.",
            query_heads=heads,
            kv_heads=heads,
            head_dim=hidden_size // heads,
            rope=None,
            scale=scale / (layer + 1) if by_layer else scale,
            norm="ln_1",
            qkv=("attn.c_attn",),
            out="attn.c_proj",
            qkv_bias=True,
            out_bias=True,
            transposed=True,
        )
        mlp = Mlp(
            layer=layer,
            prefix="h.{}.",
            size=mlp_size,
            activation=activation,
            norm="ln_2",
            gate=None,
            up="mlp.c_fc",
            down="mlp.c_proj",
            bias=True,
            transposed=True,
        )
        blocks += attention, mlp
    return Architecture(
        names=TensorNames(prefix="transformer.", buffers=(".attn.bias", ".attn.masked_bias")),
        vocab_size=settings.take("vocab_size"),
        context=settings.take("n_positions"),
        hidden_size=hidden_size,
        norm_epsilon=settings.take("layer_norm_epsilon"),
        layer_norm=True,
        embedding=Embedding(module="wte", positions="wpe"),
        blocks=tuple(blocks),
        head=LmHead(norm="ln_f", tied=settings.take("tie_word_embeddings", True)),
    )


def _lfm2_mlp_size(settings: Settings) -> int:
    size: int = settings.take("intermediate_size")
    multiplier, multiple = settings.take("block_ffn_dim_multiplier", None), settings.take("block_multiple_of")
    if settings.take("block_auto_adjust_ff_dim"):
        size = int(2 * size / 3)
        if multiplier is not None:
            size = -(-int(multiplier * size) // multiple) * multiple
    return size


def lfm2(settings: Settings, max_model_len: int | None) -> Architecture:
    # Published configs repeat some settings under the names that training used, and transformers reads none of these.
    repeated = ("block_dim", "conv_dim", "conv_dim_out", "num_heads", "block_norm_eps", "theta", "full_attn_idxs")
    for name in (
        *repeated,
        "block_mlp_init_scale",
        "block_out_init_scale",
        "block_use_xavier_init",
        "conv_use_xavier_init",
    ):
        settings.take(name, None)
    for name in ("block_use_swiglu", "use_pos_enc"):
        settings.expect(name, True)
    settings.give("hidden_act", "silu")
    settings.give("rms_norm_eps", settings.take("norm_eps"))
    settings.give("intermediate_size", _lfm2_mlp_size(settings))
    kinds, taps, bias = settings.take("layer_types"), settings.take("conv_L_cache"), settings.take("conv_bias", False)
    if not set(kinds) <= {"conv", "full_attention"}:
        settings.refuse("layer_types", kinds)
    if taps < 2:
        settings.refuse("conv_L_cache", taps)

    decoder = rotary_decoder(settings, max_model_len).replace_blocks(
        SelfAttention,
        norm="operator_norm",
        query_norm="self_attn.q_layernorm",
        key_norm="self_attn.k_layernorm",
        out="self_attn.out_proj",
    )
    decoder = decoder.replace_blocks(
        Mlp, norm="ffn_norm", gate="feed_forward.w1", up="feed_forward.w3", down="feed_forward.w2"
    )
    blocks = (
        ShortConv(layer=each.layer, channels=decoder.hidden_size, taps=taps, bias=bias)
        if isinstance(each, SelfAttention) and kinds[each.layer] == "conv"
        else each
        for each in decoder.blocks
    )
    return replace(decoder, blocks=tuple(blocks), head=replace(decoder.head, norm="embedding_norm"))


def _text_decoder(settings: Settings, max_model_len: int | None, text: str, vision: str) -> Architecture:
    """Of an image-text model. The other outer settings are its vision side's, which transformers runs."""
    inner = Settings(settings.take("text_config"), "text_config.")
    for name in ("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha"):  # SmolVLM's, which nothing reads
        inner.take(name, None)
    inner.expect("final_logit_softcapping", None)  # transformers would ignore it here
    decoder = describe_settings(inner, max_model_len)
    settings.expect("quantization_config", None)
    head = replace(decoder.head, tied=settings.take("tie_word_embeddings", False))
    settings.take_rest()
    renames = ((rf"^(model\.)?{text}\.", ""), *decoder.names.renames)
    names = replace(decoder.names, renames=renames, vision=rf"(model\.)?({vision})\.")
    return replace(decoder, names=names, head=head, takes_images=True)


def idefics3(settings: Settings, max_model_len: int | None) -> Architecture:
    return _text_decoder(settings, max_model_len, "text_model", "vision_model|connector")


def llava(settings: Settings, max_model_len: int | None) -> Architecture:
    return _text_decoder(settings, max_model_len, "language_model", "vision_tower|multi_modal_projector")


def gemma3(settings: Settings, max_model_len: int | None) -> Architecture:
    image_span = settings.take("mm_tokens_per_image")
    return llava(settings, max_model_len).replace_blocks(SelfAttention, image_span=image_span)
