"""Tiny checkpoints of the families whose images change the decoder's positions, stream or attention."""

import copy
import json

import attention_families
import hybrids
import pytest
import tiny
import torch
import transformers
from seeing import TEMPLATE
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

_TEXT = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": tiny.CONTEXT}
_TEXT |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 48}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}
_GEMMA4_TOWER |= {"pooling_kernel_size": 2, "standardize": True}
_GEMMA4_TEXT = attention_families.SETTINGS["gemma4_text with shared KV"]


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [*sections], **more}}


# By a name that starts with the model type: the text decoder's settings, and the tower's.
SETTINGS = {
    "qwen2_5_vl": (_mrope(1, 3, 2), _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    # The second level of DeepStack comes after the last layer, where only rows that want logits are left.
    "qwen3_vl": (
        _mrope(4, 3, 1, mrope_interleaved=True) | {"head_dim": 16},
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5_moe": (
        hybrids.SETTINGS["qwen3_5_moe_text"] | _mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25),
        _QWEN3_TOWER,
    ),
    "gemma3": (tiny.DISTINCTIVE["gemma3_text"] | {"sliding_window": 10}, _TOWER | {"image_size": 16}),
    "gemma4": (_GEMMA4_TEXT | {"use_bidirectional_attention": "vision"}, _GEMMA4_TOWER),
    "gemma4 with causal images": (_GEMMA4_TEXT, _GEMMA4_TOWER),
}


def _processor(family):
    marks = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<|video|>"}
    marks |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    mark = {"gemma3": "<boi>", "gemma4": "<soft>"}.get(family, "<boi><soft><eoi>")
    template = TEMPLATE.replace("MARK", mark)
    tokenizer = tiny.byte_tokenizer(adds_bos=True, template=template, extra_special_tokens=marks)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)
    if family == "gemma4":
        reason = "the oldest transformers imports torchvision for it"
        kind = pytest.importorskip("transformers.models.gemma4.processing_gemma4", reason=reason).Gemma4Processor
        images = Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    else:
        kind = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        images = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    without_video = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return without_video(**parts, chat_template=template)


def save_family(folder, name):
    """Returns transformers' model and processor."""
    family, (text, tower) = name.split()[0], copy.deepcopy(SETTINGS[name])
    processor = _processor(family)
    tokenizer = processor.tokenizer
    text = {key: value for key, value in (_TEXT | text).items() if value is not None} | {"vocab_size": len(tokenizer)}
    outer = {"image_token_id": tokenizer.image_token_id}
    if family == "gemma3":
        outer = {"image_token_index": tokenizer.image_token_id, "mm_tokens_per_image": 16}
    elif family == "gemma4":
        text["vocab_size_per_layer_input"] = len(tokenizer)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **outer)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    hybrids.with_long_memory(model).generation_config.eos_token_id = None
    tiny.save(folder, model, tokenizer)
    if family == "gemma3":
        processor.save_pretrained(folder)
    elif family == "gemma4":
        settings = {"image_processor": json.loads(processor.image_processor.to_json_string())}
        (folder / "processor_config.json").write_text(json.dumps(settings))
    else:
        processor.image_processor.save_pretrained(folder)
    return model, processor
