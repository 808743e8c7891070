"""Gemma 4, whose layers differ in their heads, may share keys and values, and may each have an input of their own."""

from dataclasses import replace
from typing import Any

from framework_native.kernels.operations import Rope
from framework_native.models.architecture import Architecture
from framework_native.models.blocks.attention import SelfAttention, SharedKvAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.ends import Embedding, LmHead
from framework_native.models.blocks.experts import ExpertsBesideMlp
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.blocks.per_layer import LayerScale, PerLayerEmbeddings, PerLayerInput
from framework_native.models.families import describe_settings
from framework_native.models.names import TensorNames
from framework_native.models.rope import read_rope
from framework_native.models.rotary import read_activation, read_windows
from framework_native.models.settings import Settings

_MOST_IMAGE_TOKENS = 1120  # the largest budget that its processor accepts


def gemma4_text(settings: Settings, max_model_len: int | None) -> Architecture:
    """It reads the names of the whole multimodal model too, since transformers loads either from one folder."""
    if (both_ways := settings.take("use_bidirectional_attention", None)) not in (None, "vision"):
        settings.refuse("use_bidirectional_attention", both_ways)
    vocab_size, hidden_size = settings.take("vocab_size"), settings.take("hidden_size")
    attentions, context = _attentions(settings, max_model_len)
    if both_ways:
        attentions = [replace(each, image_span=_MOST_IMAGE_TOKENS) if each.window else each for each in attentions]
    activation, input_size = (
        read_activation(settings, "hidden_activation"),
        settings.take("hidden_size_per_layer_input", 0),
    )
    mlp_size, doubled = settings.take("intermediate_size"), settings.take("use_double_wide_mlp", False)
    routing, blocks = _routing(settings), list[Block]()
    if input_size:
        settings.expect("vocab_size_per_layer_input", vocab_size)
        blocks.append(
            PerLayerEmbeddings(layers=len(attentions), size=input_size, stand_in=settings.take("pad_token_id", 0))
        )
    settings.ignore("vocab_size_per_layer_input")

    unused = [r"audio_tower\.", r"embed_audio\."]
    for layer, attention in enumerate(attentions):
        if shares := isinstance(attention, SharedKvAttention):  # checkpoints hold its keys' weights all the same
            unused.append(rf"layers\.{layer}\.self_attn\.[kv]_(proj|norm)\b")
        size = mlp_size * (2 if doubled and shares else 1)
        mlp = Mlp(layer=layer, size=size, activation=activation, norm="pre_feedforward_layernorm")
        both = ExpertsBesideMlp(layer=layer, shared=mlp, activation=activation, **routing) if routing else mlp
        blocks += attention, replace(both, out_norm="post_feedforward_layernorm")
        if input_size:
            blocks.append(PerLayerInput(layer=layer, size=input_size, activation=activation))
        blocks.append(LayerScale(layer=layer))
    return Architecture(
        names=TensorNames(
            prefix="model.",
            unused="|".join(unused),
            renames=((r"^(model\.)?language_model\.", ""), (r"\.router\.scale$", ".router.norm.weight")),
            vision=r"(model\.)?(vision_tower|embed_vision)\.",
        ),
        vocab_size=vocab_size,
        context=context,
        hidden_size=hidden_size,
        norm_epsilon=settings.take("rms_norm_eps"),
        embedding=Embedding(),
        embedding_scale=hidden_size**0.5,
        blocks=tuple(blocks),
        head=LmHead(
            tied=settings.take("tie_word_embeddings", False), softcap=settings.take("final_logit_softcapping", None)
        ),
    )


def gemma4(settings: Settings, max_model_len: int | None) -> Architecture:
    """Without sound. The other outer settings are its vision and audio sides'."""
    decoder = describe_settings(Settings(settings.take("text_config"), "text_config."), max_model_len)
    settings.expect("quantization_config", None)
    head = replace(decoder.head, tied=settings.take("tie_word_embeddings", False))
    return replace(decoder, head=head, takes_images=settings.take_rest().get("vision_config") is not None)


def _attentions(settings: Settings, max_model_len: int | None) -> tuple[list[SelfAttention], int]:
    """Each layer's, and the longest context that they all serve."""
    windows, trained = read_windows(settings), settings.take("max_position_embeddings")
    settings.expect("num_hidden_layers", len(windows))
    heads, bias = settings.take("num_attention_heads"), settings.take("attention_bias", False)
    keys_are_values, ropes = settings.take("attention_k_eq_v", False), settings.take("rope_parameters")
    first_shared = len(windows) - settings.take("num_kv_shared_layers", 0)
    attentions: list[SelfAttention] = []
    rotations: dict[tuple[str, int], tuple[Rope, int]] = {}
    for layer, (kv_heads, head_dim) in enumerate(_heads(settings, windows, keys_are_values)):
        window = windows[layer]
        kind = "sliding_attention" if window else "full_attention"
        if (kind, head_dim) not in rotations:
            rotations[kind, head_dim] = _rope(ropes[kind], head_dim, trained, max_model_len)
        fields: dict[str, Any] = {
            "layer": layer,
            "query_heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "rope": rotations[kind, head_dim][0],
            "scale": 1.0,
            "window": window,
            "query_norm": "self_attn.q_norm",
            "out_norm": "post_attention_layernorm",
            "qkv_bias": bias,
            "out_bias": bias,
        }
        if layer < first_shared:
            qkv = tuple(f"self_attn.{each}_proj" for each in ("qkk" if keys_are_values and not window else "qkv"))
            attentions.append(SelfAttention(**fields, qkv=qkv, key_norm="self_attn.k_norm", value_norm=True))
            continue
        source = next((each for each in attentions[:first_shared][::-1] if each.window == window), None)
        if source is None or (source.kv_heads, source.head_dim) != (kv_heads, head_dim):
            settings.refuse("num_kv_shared_layers", len(windows) - first_shared)
        attentions.append(SharedKvAttention(**fields, kv_layer=source.layer))
    return attentions, min(context for _, context in rotations.values())


def _heads(settings: Settings, windows: tuple[int | None, ...], keys_are_values: bool) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size. Releases of transformers spell the global layers' in two ways."""
    kv_heads, head_dim = settings.take("num_key_value_heads"), settings.take("head_dim")
    global_heads = settings.take("num_global_key_value_heads", kv_heads)
    wide = global_heads if keys_are_values else kv_heads, settings.take("global_head_dim", head_dim)
    heads = [(kv_heads, head_dim) if window else wide for window in windows]
    for layer, changes in settings.take("per_layer_config", {}).items():
        own = Settings(changes, f"per_layer_config.{layer}.")
        heads[int(layer)] = own.take("num_key_value_heads", kv_heads), own.take("head_dim", head_dim)
        for name, value in own.take_rest().items():
            own.refuse(name, value)
    return heads


def _rope(parameters: dict[str, Any], head_dim: int, trained: int, max_model_len: int | None) -> tuple[Rope, int]:
    """The `proportional` kind has a whole head's frequencies, of which the last are zero."""
    share = 1.0
    if parameters.get("rope_type") == "proportional":
        parameters = {"factor": 1.0} | parameters | {"rope_type": "linear"}
        share = parameters.pop("partial_rotary_factor", 1.0)
    rope, context = read_rope(Settings({"rope_parameters": parameters}), head_dim, trained, max_model_len)
    turning = rope.frequencies[: int(share * head_dim // 2)]
    return replace(rope, frequencies=turning + (0.0,) * (head_dim // 2 - len(turning))), context


def _routing(settings: Settings) -> dict[str, Any]:
    if not settings.take("enable_moe_block", False):
        settings.ignore("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
        return {}
    count, chosen = settings.take("num_experts"), settings.take("top_k_experts")
    if not 1 <= chosen <= count:
        settings.refuse("top_k_experts", chosen)
    size = settings.take("moe_intermediate_size")
    settings.expect("expert_intermediate_size", size)
    return {"count": count, "chosen": chosen, "size": size, "normalised": True}
