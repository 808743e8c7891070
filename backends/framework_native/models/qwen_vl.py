"""Qwen's image-text models, whose RoPE has three axes."""

from collections.abc import Sequence
from dataclasses import replace

from framework import UnsupportedError
from framework_native.kernels.operations import Rope
from framework_native.models.architecture import Architecture
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.deepstack import DeepStack
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.descriptions import qwen2, qwen3
from framework_native.models.settings import Settings


def take_mrope_sections(settings: Settings, default: Sequence[int]) -> Sequence[int]:
    """How many frequencies follow time, height and width. The family decides their order, as in transformers."""
    rope = dict(settings.take("rope_parameters"))
    rope.pop("mrope_interleaved", None)
    sections: Sequence[int] = rope.pop("mrope_section", default)
    settings.give("rope_parameters", rope)
    return sections


def as_qwen_vl_text(decoder: Architecture, sections: Sequence[int], interleaved: bool) -> Architecture:
    """With M-RoPE, and the names of the whole image-text model."""
    blocks = (
        replace(each, rope=_with_axes(each.rope, sections, interleaved))
        if isinstance(each, SelfAttention) and each.rope
        else each
        for each in decoder.blocks
    )
    names = replace(decoder.names, renames=((r"^(model\.)?language_model\.", ""),), vision=r"(model\.)?visual\.")
    return replace(decoder, blocks=tuple(blocks), names=names)


def qwen2_5_vl(settings: Settings, max_model_len: int | None) -> Architecture:
    text = Settings(settings.take("text_config"), "text_config.")
    sections = take_mrope_sections(text, [16, 24, 24])
    return _with_outer(as_qwen_vl_text(qwen2(text, max_model_len), sections, interleaved=False), text, settings)


def qwen3_vl(settings: Settings, max_model_len: int | None) -> Architecture:
    values = settings.take("text_config")
    text = Settings(values | {"layer_types": ["full_attention"] * values["num_hidden_layers"]}, "text_config.")
    sections = take_mrope_sections(text, [24, 20, 20])
    decoder = as_qwen_vl_text(qwen3(text, max_model_len), sections, interleaved=True)
    levels, blocks = len(settings.take("vision_config")["deepstack_visual_indexes"]), list[Block]()
    for block in decoder.blocks:
        blocks.append(block)
        if isinstance(block, Mlp) and block.layer < levels:
            blocks.append(DeepStack(layer=block.layer))
    return _with_outer(replace(decoder, blocks=tuple(blocks)), text, settings)


def _with_outer(decoder: Architecture, text: Settings, outer: Settings) -> Architecture:
    """The other outer settings are the vision side's, which transformers runs."""
    text.refuse_unread()
    outer.expect("quantization_config", None)
    head = replace(decoder.head, tied=outer.take("tie_word_embeddings", False))
    outer.take_rest()
    return replace(decoder, head=head, takes_images=True)


def _with_axes(rope: Rope, sections: Sequence[int], interleaved: bool) -> Rope:
    count = len(rope.frequencies)
    if len(sections) != 3 or not (interleaved or sum(sections) == count):
        raise UnsupportedError(f"mrope_section={sections!r:.80} does not share {count} frequencies among three axes")
    if interleaved:
        return replace(rope, axes=tuple(at % 3 if at < 3 * sections[at % 3] else 0 for at in range(count)))
    return replace(rope, axes=tuple(axis for axis, size in enumerate(sections) for _ in range(size)))
