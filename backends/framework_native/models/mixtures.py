"""The bundled mixtures of experts that differ from Mixtral in more than their names."""

from dataclasses import replace

from framework_native.kernels.operations import SWIGLU_ALPHA, SWIGLU_LIMIT
from framework_native.models.architecture import Architecture
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.latent_attention import LatentAttention
from framework_native.models.descriptions import llama
from framework_native.models.rope import yarn_magnitude
from framework_native.models.rotary import read_windows, rotary_decoder
from framework_native.models.routing import read_expert_counts, read_grouped_routing, read_sparse_layers, with_experts
from framework_native.models.settings import Settings
from framework_native.models.variants import with_olmo_norms


def gpt_oss(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.ignore("experts_per_token", "initial_context_length")  # OpenAI's names for two other settings
    settings.expect("swiglu_alpha", SWIGLU_ALPHA)
    settings.expect("swiglu_limit", SWIGLU_LIMIT)
    decoder = llama(settings, max_model_len)
    return with_experts(
        decoder.replace_blocks(SelfAttention, window=read_windows(settings), sinks="self_attn.sinks"),
        **read_expert_counts(settings),
        normalised=True,
        activation="clamped_swiglu",
        router="mlp.router",
        bias=True,
        interleaved=True,
    )


def olmoe(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.expect("clip_qkv", None)
    decoder = with_olmo_norms(llama(settings, max_model_len))
    return with_experts(decoder, **read_expert_counts(settings), normalised=settings.take("norm_topk_prob"))


def qwen2_moe(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = rotary_decoder(settings, max_model_len)
    return with_experts(
        decoder.replace_blocks(SelfAttention, qkv_bias=settings.take("qkv_bias", True), window=read_windows(settings)),
        read_sparse_layers(decoder, settings),
        ("mlp.shared_expert", settings.take("shared_expert_intermediate_size")),
        **read_expert_counts(settings),
        size=settings.take("moe_intermediate_size"),
        normalised=settings.take("norm_topk_prob"),
        shared_gate="mlp.shared_expert_gate",
    )


def _with_deepseek_experts(decoder: Architecture, settings: Settings) -> Architecture:
    """Also skips the layers for multi-token prediction, which are numbered on from the last."""
    settings.ignore("ep_size", "aux_loss_alpha", "seq_aux")  # for training
    settings.expect("moe_layer_freq", 1)
    layers, size = decoder.blocks[-1].layer + 1, settings.take("moe_intermediate_size")
    shared_size = size * settings.take("n_shared_experts", 0)
    decoder = with_experts(
        decoder,
        range(settings.take("first_k_dense_replace"), layers),
        ("mlp.shared_experts", shared_size) if shared_size else None,
        **read_grouped_routing(settings),
        size=size,
    )
    more = max(settings.take("num_nextn_predict_layers", 0), settings.take("num_mtp_layers", 0))
    unused = "|".join(rf"layers\.{layer}\." for layer in range(layers, layers + more))
    return replace(decoder, names=replace(decoder.names, unused=unused or None))


def glm4_moe(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = rotary_decoder(settings, max_model_len, partial_rope=True)
    decoder = decoder.replace_blocks(SelfAttention, qkv_bias=settings.take("attention_bias", False))
    if settings.take("use_qk_norm", False):
        decoder = decoder.replace_blocks(SelfAttention, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return _with_deepseek_experts(decoder, settings)


def deepseek_v3(settings: Settings, max_model_len: int | None) -> Architecture:
    still_dim, rotary_dim = settings.take("qk_nope_head_dim"), settings.take("qk_rope_head_dim")
    settings.ignore("qk_head_dim")  # their sum
    settings.give("head_dim", rotary_dim)
    rope, scale = settings.take("rope_parameters"), (still_dim + rotary_dim) ** -0.5
    settings.give("rope_parameters", rope)
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    latent, query_rank = settings.take("kv_lora_rank"), settings.take("q_lora_rank", None)
    if latent % 2:
        settings.refuse("kv_lora_rank", latent)
    value_dim, interleaved = settings.take("v_head_dim"), settings.take("rope_interleave", False)
    bias = settings.take("attention_bias", False)

    def with_latents(block: Block) -> Block:
        if not isinstance(block, SelfAttention) or block.rope is None:
            return block
        if block.kv_heads != block.query_heads:
            settings.refuse("num_key_value_heads", block.kv_heads)
        return LatentAttention(
            layer=block.layer,
            query_heads=block.query_heads,
            query_rank=query_rank,
            latent=latent,
            still_dim=still_dim,
            value_dim=value_dim,
            rope=block.rope,
            interleaved=interleaved,
            scale=scale,
            bias=bias,
        )

    decoder = rotary_decoder(settings, max_model_len)
    return _with_deepseek_experts(replace(decoder, blocks=tuple(map(with_latents, decoder.blocks))), settings)
