"""Reads the settings that mixtures of experts share."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from framework_native.models.architecture import Architecture
from framework_native.models.blocks.experts import Experts
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.settings import Settings


def read_expert_counts(settings: Settings) -> dict[str, Any]:
    """The fields `count` and `chosen` of `Experts`."""
    count = settings.take("num_experts", None) or settings.take("n_routed_experts", None)
    count = count or settings.take("num_local_experts")
    settings.expect("num_local_experts", count)
    if not 1 <= (chosen := settings.take("num_experts_per_tok")) <= count:
        settings.refuse("num_experts_per_tok", chosen)
    return {"count": count, "chosen": chosen}


def read_grouped_routing(settings: Settings) -> dict[str, Any]:
    """The fields of `Experts` that make DeepSeek-V3's router, the counts included."""
    fields = read_expert_counts(settings)
    settings.expect("scoring_func", "sigmoid")
    settings.expect("topk_method", "noaux_tc")
    groups, chosen_groups = settings.take("n_group"), settings.take("topk_group")
    if groups < 1 or fields["count"] % groups or fields["count"] < 2 * groups:
        settings.refuse("n_group", groups)
    if chosen_groups > groups or fields["count"] // groups * chosen_groups < fields["chosen"]:
        settings.refuse("topk_group", chosen_groups)
    return fields | {
        "sigmoid": True,
        "groups": groups,
        "chosen_groups": chosen_groups,
        "normalised": settings.take("norm_topk_prob", False),
        "routed_scale": float(settings.take("routed_scaling_factor")),
    }


def read_sparse_layers(decoder: Architecture, settings: Settings) -> set[int]:
    """Those in which Qwen's mixtures have experts."""
    step, plain = settings.take("decoder_sparse_step"), settings.take("mlp_only_layers", [])
    return {each.layer for each in decoder.blocks if (each.layer + 1) % step == 0} - set(plain)


def with_experts(
    decoder: Architecture,
    layers: Container[int] | None = None,
    shared: tuple[str, int] | None = None,
    **fields: Any,
) -> Architecture:
    """In place of these layers' MLPs, or of all, and by default with their size and activation.

    `shared` is a shared expert's module and size.
    """

    def experts(mlp: Mlp) -> Experts:
        own: dict[str, Any] = {"size": mlp.size, "activation": mlp.activation}
        if shared is not None:
            module, size = shared
            gate, up, down = (f"{module}.{name}_proj" for name in ("gate", "up", "down"))
            own["shared"] = replace(mlp, size=size, gate=gate, up=up, down=down)
        return Experts(layer=mlp.layer, **own | fields)

    blocks = (
        experts(each) if isinstance(each, Mlp) and (layers is None or each.layer in layers) else each
        for each in decoder.blocks
    )
    return replace(decoder, blocks=tuple(blocks))
