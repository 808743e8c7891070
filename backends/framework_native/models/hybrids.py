"""The bundled families in which most layers are recurrent, and only some attend."""

import math
from collections.abc import Container
from dataclasses import replace

from framework_native.models.architecture import Architecture
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.ends import Embedding, LmHead
from framework_native.models.blocks.experts import Experts
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.blocks.recurrent import GatedDeltaNet, Mamba2
from framework_native.models.families import describe_settings
from framework_native.models.names import TensorNames
from framework_native.models.qwen_vl import as_qwen_vl_text, take_mrope_sections
from framework_native.models.rotary import read_activation, rotary_decoder
from framework_native.models.routing import read_expert_counts, read_grouped_routing, read_sparse_layers, with_experts
from framework_native.models.settings import Settings
from framework_native.models.variants import with_granite_multipliers

_RECURRENT, _ATTENDING = ("linear_attention", "mamba"), ("full_attention", "attention")  # as layers' kinds are spelt


def _taps(settings: Settings, name: str) -> int:
    taps: int = settings.take(name)
    if taps < 2:
        settings.refuse(name, taps)
    return taps


def _with_recurrent_layers(decoder: Architecture, settings: Settings, block: Block) -> Architecture:
    """A copy of `block` replaces attention wherever `layer_types` says so."""
    kinds = settings.take("layer_types")
    if not set(kinds) <= {*_RECURRENT, *_ATTENDING}:
        settings.refuse("layer_types", kinds)
    layers = {layer for layer, kind in enumerate(kinds) if kind in _RECURRENT}
    blocks = (
        replace(block, layer=each.layer) if isinstance(each, SelfAttention) and each.layer in layers else each
        for each in decoder.blocks
    )
    return replace(decoder, blocks=tuple(blocks))


def _gated_delta_decoder(settings: Settings, max_model_len: int | None, interleaved: bool = False) -> Architecture:
    settings.ignore("full_attention_interval", "mamba_ssm_dtype")  # layer_types has one, and states are float32
    settings.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    settings.expect("attn_output_gate", True)
    if (gate := settings.take("output_gate_type", "silu")) not in ("silu", "swish"):
        settings.refuse("output_gate_type", gate)
    settings.expect("hidden_act", "silu")  # the convolution's too
    settings.give("hidden_act", "silu")
    bias = settings.take("attention_bias", False)
    decoder = rotary_decoder(settings, max_model_len, partial_rope=True).replace_blocks(
        SelfAttention,
        gated=True,
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        qkv_bias=bias,
        out_bias=bias,
    )
    recurrent = GatedDeltaNet(
        layer=0,
        heads=settings.take("linear_num_value_heads"),
        key_heads=settings.take("linear_num_key_heads"),
        key_dim=settings.take("linear_key_head_dim"),
        value_dim=settings.take("linear_value_head_dim"),
        taps=_taps(settings, "linear_conv_kernel_dim"),
        interleaved=interleaved,
    )
    decoder = _with_recurrent_layers(decoder, settings, recurrent)
    return replace(decoder, norm_offset=1.0, names=replace(decoder.names, unused=r"mtp\."))


def _with_qwen_experts(
    decoder: Architecture, settings: Settings, normalised: bool, layers: Container[int] | None = None
) -> Architecture:
    return with_experts(
        decoder,
        layers,
        shared=("mlp.shared_expert", settings.take("shared_expert_intermediate_size")),
        shared_gate="mlp.shared_expert_gate",
        size=settings.take("moe_intermediate_size"),
        normalised=normalised,
        **read_expert_counts(settings),
    )


def qwen3_next(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = _gated_delta_decoder(settings, max_model_len, interleaved=True)
    return _with_qwen_experts(decoder, settings, settings.take("norm_topk_prob"), read_sparse_layers(decoder, settings))


def qwen3_5_text(settings: Settings, max_model_len: int | None) -> Architecture:
    """It reads the names of the whole image-text model too, since transformers loads either from one folder."""
    sections = take_mrope_sections(settings, [11, 11, 10])
    return as_qwen_vl_text(_gated_delta_decoder(settings, max_model_len), sections, interleaved=True)


def qwen3_5_moe_text(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.give("intermediate_size", 0)  # no layer is dense
    settings.expect("norm_topk_prob", True)
    settings.expect("decoder_sparse_step", 1)
    return _with_qwen_experts(qwen3_5_text(settings, max_model_len), settings, normalised=True)


def qwen3_5(settings: Settings, max_model_len: int | None) -> Architecture:
    """Dense or not, as its text config says. The other outer settings are its vision side's."""
    decoder = describe_settings(Settings(settings.take("text_config"), "text_config."), max_model_len)
    settings.expect("quantization_config", None)
    assert isinstance(decoder.head, LmHead)
    tied = settings.take("tie_word_embeddings", False) or decoder.head.tied
    settings.take_rest()
    return replace(decoder, head=replace(decoder.head, tied=tied), takes_images=True)


def _expect_unlimited_steps(settings: Settings) -> None:
    """transformers would clamp the step in a prompt, and not as it decodes."""
    if tuple(limit := settings.take("time_step_limit", (0, math.inf))) != (0, math.inf):
        settings.refuse("time_step_limit", limit)


def granitemoehybrid(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.ignore("init_method", "mamba_chunk_size", "mamba_expand", "time_step_min", "time_step_max")
    _expect_unlimited_steps(settings)
    settings.expect("normalization_function", "rmsnorm")
    settings.expect("hidden_act", "silu")  # the convolution's too
    settings.give("hidden_act", "silu")
    decoder, bias = rotary_decoder(settings, max_model_len), settings.take("attention_bias", False)
    decoder = decoder.replace_blocks(SelfAttention, qkv_bias=bias, out_bias=bias)
    if (positions := settings.take("position_embedding_type", "nope")) == "nope":
        decoder = decoder.replace_blocks(SelfAttention, rope=None)
    elif positions != "rope":
        settings.refuse("position_embedding_type", positions)
    recurrent = Mamba2(
        layer=0,
        mixer="mamba",
        heads=settings.take("mamba_n_heads"),
        key_heads=settings.take("mamba_n_groups"),
        key_dim=settings.take("mamba_d_state"),
        value_dim=settings.take("mamba_d_head"),
        taps=_taps(settings, "mamba_d_conv"),
        bias=settings.take("mamba_proj_bias", False),
        conv_bias=settings.take("mamba_conv_bias", False),
    )
    shared_size, count = settings.take("shared_intermediate_size"), settings.take("num_local_experts", 0)
    settings.give("num_local_experts", count)
    counts = read_expert_counts(settings) if count else {}
    settings.ignore("num_experts_per_tok")  # which a dense model may have too

    def feed_forward(mlp: Mlp) -> Block:
        fused = "shared_mlp.input_linear"
        shared = replace(mlp, size=shared_size, gate=fused, up=fused, down="shared_mlp.output_linear")
        if not count:
            return shared
        return Experts(
            layer=mlp.layer,
            size=mlp.size,
            normalised=True,
            activation=mlp.activation,
            router="block_sparse_moe.router",
            experts="block_sparse_moe.experts",
            shared=shared,
            **counts,
        )

    decoder = _with_recurrent_layers(decoder, settings, recurrent)
    blocks = tuple(feed_forward(each) if isinstance(each, Mlp) else each for each in decoder.blocks)
    renames = (
        (r"block_sparse_moe\.input_linear\.weight", "block_sparse_moe.experts.gate_up_proj"),
        (r"block_sparse_moe\.output_linear\.weight", "block_sparse_moe.experts.down_proj"),
        (r"router\.layer\.", "router."),
    )
    decoder = replace(decoder, blocks=blocks, names=replace(decoder.names, renames=renames))
    return with_granite_multipliers(decoder, settings)


def _nemotron_experts(settings: Settings, mlp: Mlp) -> Experts:
    size, latent = settings.take("moe_shared_expert_intermediate_size"), settings.take("moe_latent_size", None)
    if latent and mlp.bias:
        settings.refuse("mlp_bias", True)
    return Experts(
        layer=0,
        norm="norm",
        router="mixer.gate",
        experts="mixer.experts",
        size=settings.take("moe_intermediate_size"),
        activation=mlp.activation,
        gated=False,
        latent=latent,
        shared=replace(mlp, size=size, up="mixer.shared_experts.up_proj", down="mixer.shared_experts.down_proj"),
        **read_grouped_routing(settings),
    )


def nemotron_h(settings: Settings, max_model_len: int | None) -> Architecture:
    """Each layer is one block, and attention has no positions."""
    # Those of training and of other kernels, then those that published configs carry and transformers never reads.
    settings.ignore("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "chunk_size")
    settings.ignore("use_mamba_kernels", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "residual_in_fp32")
    settings.ignore("num_nextn_predict_layers", "mtp_layers_block_type", "num_logits_to_keep", "num_hidden_layers")
    settings.ignore("expand", "rms_norm_eps", "norm_eps", "time_step_rank", "mamba_num_groups", "mamba_state_dim")
    settings.ignore("rope_theta", "rope_parameters", "partial_rotary_factor", "num_query_groups", "n_shared_experts")
    _expect_unlimited_steps(settings)
    settings.expect("mamba_hidden_act", "silu")
    head_dim = settings.take("head_dim")
    settings.expect("attention_head_dim", head_dim)
    attention = SelfAttention(
        layer=0,
        norm="norm",
        query_heads=settings.take("num_attention_heads"),
        kv_heads=settings.take("num_key_value_heads"),
        head_dim=head_dim,
        rope=None,
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        out="mixer.o_proj",
    )
    mamba = Mamba2(
        layer=0,
        norm="norm",
        heads=settings.take("mamba_num_heads"),
        key_heads=settings.take("n_groups"),
        key_dim=settings.take("ssm_state_size"),
        value_dim=settings.take("mamba_head_dim"),
        taps=_taps(settings, "conv_kernel"),
        bias=settings.take("use_bias", False),
        conv_bias=settings.take("use_conv_bias", False),
    )
    mlp = Mlp(
        layer=0,
        norm="norm",
        size=settings.take("intermediate_size"),
        activation=read_activation(settings, "mlp_hidden_act"),
        gate=None,
        up="mixer.up_proj",
        down="mixer.down_proj",
        bias=settings.take("mlp_bias", False),
    )
    by_kind: dict[str, Block] = dict.fromkeys(_RECURRENT, mamba) | dict.fromkeys(_ATTENDING, attention)
    by_kind |= {"mlp": mlp, "moe": _nemotron_experts(settings, mlp)}
    if not set(kinds := settings.take("layers_block_type")) <= set(by_kind):
        settings.refuse("layers_block_type", kinds)

    def in_layer(block: Block, layer: int) -> Block:
        if isinstance(block, Experts) and block.shared:
            block = replace(block, shared=replace(block.shared, layer=layer))
        return replace(block, layer=layer)

    return Architecture(
        names=TensorNames(prefix="model.", renames=((r"^backbone\.", ""),), unused=r"mtp\."),
        vocab_size=settings.take("vocab_size"),
        context=settings.take("max_position_embeddings"),
        hidden_size=settings.take("hidden_size"),
        norm_epsilon=settings.take("layer_norm_epsilon"),
        embedding=Embedding(module="embeddings"),
        blocks=tuple(in_layer(by_kind[kind], layer) for layer, kind in enumerate(kinds)),
        head=LmHead(norm="norm_f", tied=settings.take("tie_word_embeddings", False)),
    )
