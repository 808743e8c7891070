"""The bundled dense families that move Llama's norms, scales or rotations."""

from dataclasses import replace

from framework_native.models.architecture import Architecture, PerLayer
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.ends import Embedding
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.descriptions import llama, llava, mistral
from framework_native.models.names import TensorNames
from framework_native.models.rope import read_rope
from framework_native.models.rotary import read_windows, rotary_decoder
from framework_native.models.settings import Settings


def with_olmo_norms(decoder: Architecture) -> Architecture:
    names = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
    return decoder.replace_blocks(SelfAttention, **names, norms_span_heads=True)


def olmo2(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.expect("mlp_bias", False)
    decoder = with_olmo_norms(llama(settings, max_model_len))
    decoder = decoder.replace_blocks(SelfAttention, norm=None, out_norm="post_attention_layernorm")
    return decoder.replace_blocks(Mlp, norm=None, out_norm="post_feedforward_layernorm")


def olmo3(settings: Settings, max_model_len: int | None) -> Architecture:
    ropes = Settings(settings.take("rope_parameters"), "rope_parameters.")
    settings.give("rope_parameters", ropes.take("full_attention"))
    windows, decoder = read_windows(settings), olmo2(settings, max_model_len)
    full = next(each for each in decoder.blocks if isinstance(each, SelfAttention))
    local = Settings({"rope_parameters": ropes.take("sliding_attention")})
    window_rope, context = read_rope(local, full.head_dim, decoder.context, max_model_len)
    ropes.refuse_unread()
    rope = PerLayer(window_rope if window else full.rope for window in windows)
    decoder = decoder.replace_blocks(SelfAttention, window=windows, rope=rope)
    return replace(decoder, context=min(context, decoder.context))


def smollm3(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.ignore("no_rope_layer_interval")  # transformers has turned it into no_rope_layers
    decoder = llama(settings, max_model_len)
    rope = next(each.rope for each in decoder.blocks if isinstance(each, SelfAttention))
    ropes = PerLayer(rope if rotates else None for rotates in settings.take("no_rope_layers"))  # 1 means that it does
    return decoder.replace_blocks(SelfAttention, rope=ropes, window=read_windows(settings))


def with_granite_multipliers(decoder: Architecture, settings: Settings) -> Architecture:
    decoder = decoder.replace_blocks(SelfAttention, scale=float(settings.take("attention_multiplier")))
    scale = float(settings.take("residual_multiplier"))
    return replace(
        decoder,
        embedding=replace(decoder.embedding, multiplier=float(settings.take("embedding_multiplier"))),
        blocks=tuple(replace(each, out_scale=scale) for each in decoder.blocks),
        head=replace(decoder.head, scale=1 / settings.take("logits_scaling")),
    )


def granite(settings: Settings, max_model_len: int | None) -> Architecture:
    return with_granite_multipliers(llama(settings, max_model_len), settings)


def ministral3(settings: Settings, max_model_len: int | None) -> Architecture:
    rope = Settings(settings.take("rope_parameters"), "rope_parameters.")
    rope.ignore("max_position_embeddings")  # a copy of the model's
    beta, trained = rope.take("llama_4_scaling_beta"), rope.take("original_max_position_embeddings")
    settings.give("rope_parameters", rope.take_rest() | {"original_max_position_embeddings": trained})
    decoder = mistral(settings, max_model_len)
    return decoder.replace_blocks(SelfAttention, position_scaling=(float(beta), trained) if beta else None)


def mistral3(settings: Settings, max_model_len: int | None) -> Architecture:
    """As text alone. Ministral 3 is published in this form."""
    return replace(llava(settings, max_model_len), takes_images=False)


def gpt_neox(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.ignore("rotary_pct", "rotary_emb_base", "rope_theta", "num_key_value_heads")  # not read, or read by now
    settings.expect("head_dim", None)
    settings.give("rms_norm_eps", settings.take("layer_norm_eps"))
    bias = settings.take("attention_bias", True)
    decoder = rotary_decoder(settings, max_model_len, partial_rope=True).replace_blocks(
        SelfAttention,
        qkv=("attention.query_key_value",),
        by_head=True,
        out="attention.dense",
        qkv_bias=bias,
        out_bias=bias,
    )
    parallel = settings.take("use_parallel_residual")
    names = TensorNames(
        prefix="gpt_neox.",
        buffers=(".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"),
        renames=((r"^embed_out\.", "lm_head."),),
    )
    return replace(
        decoder.replace_blocks(
            Mlp, gate=None, up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h", bias=True, parallel=parallel
        ),
        names=names,
        layer_norm=True,
        embedding=Embedding(module="embed_in"),
        head=replace(decoder.head, norm="final_layer_norm"),
    )
