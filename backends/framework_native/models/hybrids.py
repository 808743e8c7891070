"""The bundled families in which most layers are recurrent, and only some attend."""

from collections.abc import Callable, Container
from dataclasses import replace

from framework_native.models.architecture import Architecture
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.experts import Experts
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.blocks.recurrent import GatedDeltaNet
from framework_native.models.families import describe_settings
from framework_native.models.rotary import rotary_decoder
from framework_native.models.settings import Settings


def _ignore(settings: Settings, *names: str) -> None:
    for name in names:
        settings.take(name, None)


def _taps(settings: Settings, name: str) -> int:
    taps: int = settings.take(name)
    if taps < 2:
        settings.refuse(name, taps)
    return taps


def _with_recurrent_layers(decoder: Architecture, settings: Settings, block: Block) -> Architecture:
    """A copy of `block` replaces attention wherever `layer_types` says so."""
    kinds = settings.take("layer_types")
    if not set(kinds) <= {"linear_attention", "mamba", "full_attention", "attention"}:
        settings.refuse("layer_types", kinds)
    layers = {layer for layer, kind in enumerate(kinds) if kind in ("linear_attention", "mamba")}
    blocks = (
        replace(block, layer=each.layer) if isinstance(each, SelfAttention) and each.layer in layers else each
        for each in decoder.blocks
    )
    return replace(decoder, blocks=tuple(blocks))


def _with_mlps_replaced(decoder: Architecture, layers: Container[int], new: Callable[[Mlp], Block]) -> Architecture:
    blocks = (new(each) if isinstance(each, Mlp) and each.layer in layers else each for each in decoder.blocks)
    return replace(decoder, blocks=tuple(blocks))


def _experts_per_token(settings: Settings, count: int) -> int:
    chosen: int = settings.take("num_experts_per_tok")
    if not 1 <= chosen <= count:
        settings.refuse("num_experts_per_tok", chosen)
    return chosen


def _gated_delta_decoder(settings: Settings, max_model_len: int | None, interleaved: bool = False) -> Architecture:
    _ignore(settings, "full_attention_interval", "mamba_ssm_dtype")  # layer_types has one, and states are float32
    _ignore(settings, "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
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
    decoder: Architecture, settings: Settings, normalised: bool, layers: Container[int]
) -> Architecture:
    count, size = settings.take("num_experts"), settings.take("moe_intermediate_size")
    chosen, shared_size = _experts_per_token(settings, count), settings.take("shared_expert_intermediate_size")
    modules = {name: f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}

    def experts(mlp: Mlp) -> Experts:
        return Experts(
            layer=mlp.layer,
            count=count,
            chosen=chosen,
            size=size,
            normalised=normalised,
            activation=mlp.activation,
            shared=replace(mlp, size=shared_size, gate=modules["gate"], up=modules["up"], down=modules["down"]),
            shared_gate="mlp.shared_expert_gate",
        )

    return _with_mlps_replaced(decoder, layers, experts)


def qwen3_next(settings: Settings, max_model_len: int | None) -> Architecture:
    decoder = _gated_delta_decoder(settings, max_model_len, interleaved=True)
    step, plain = settings.take("decoder_sparse_step"), settings.take("mlp_only_layers", [])
    layers = {each.layer for each in decoder.blocks if (each.layer + 1) % step == 0} - set(plain)
    return _with_qwen_experts(decoder, settings, settings.take("norm_topk_prob"), layers)


def qwen3_5_text(settings: Settings, max_model_len: int | None) -> Architecture:
    """It reads the names of the whole image-text model too, since transformers loads either from one folder."""
    # M-RoPE gives a text token the same position on every axis, which is plain RoPE.
    rope = settings.take("rope_parameters")
    settings.give(
        "rope_parameters", {name: rope[name] for name in rope.keys() - {"mrope_section", "mrope_interleaved"}}
    )
    decoder = _gated_delta_decoder(settings, max_model_len)
    renames = ((r"^(model\.)?language_model\.", ""),)
    return replace(decoder, names=replace(decoder.names, renames=renames, vision=r"(model\.)?visual\."))


def qwen3_5_moe_text(settings: Settings, max_model_len: int | None) -> Architecture:
    settings.give("intermediate_size", 0)  # no layer is dense
    settings.expect("norm_topk_prob", True)
    settings.expect("decoder_sparse_step", 1)
    decoder = qwen3_5_text(settings, max_model_len)
    return _with_qwen_experts(decoder, settings, True, {each.layer for each in decoder.blocks})


def qwen3_5(settings: Settings, max_model_len: int | None) -> Architecture:
    """Dense or not, as its text config says. The other outer settings are its vision side's."""
    decoder = describe_settings(Settings(settings.take("text_config"), "text_config."), max_model_len)
    settings.expect("quantization_config", None)
    tied = settings.take("tie_word_embeddings", False) or decoder.head.tied
    settings.take_rest()
    return replace(decoder, head=replace(decoder.head, tied=tied))
