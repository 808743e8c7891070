"""Checkpoints with the shapes of real models, and random weights."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")


def _shape(family: str, sizes: tuple[int, ...], kv_heads: int, tied: bool) -> dict[str, Any]:
    named = dict(zip(_SIZES, sizes, strict=True))
    return {"model_type": family, **named, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}


SHAPES = {
    "qwen3-0.6b": _shape("qwen3", (151_936, 1024, 3072, 28, 16, 128), kv_heads=8, tied=True),
    "llama-3-8b": _shape("llama", (128_256, 4096, 14_336, 32, 32, 128), kv_heads=8, tied=False),
    # Qwen3-30B-A3B, with 8 of its 48 layers.
    "qwen3-moe": _shape("qwen3_moe", (151_936, 2048, 6144, 8, 32, 128), kv_heads=4, tied=False)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "tiny": _shape("llama", (512, 128, 128, 1, 2, 64), kv_heads=1, tied=False),  # to try the benchmark itself
}
CONTEXT = 16384
_NOISE_LENGTH = 4_000_037  # a prime, so that repeating it makes no two rows alike
_SHARD_BYTES = 2 << 30


def write_checkpoint(shape: Mapping[str, Any], folder: Path) -> int:
    """Returns the bytes of weights that one token reads: not an untied embedding, and only its own experts."""
    config = transformers.AutoConfig.for_model(
        **shape, max_position_embeddings=CONTEXT, dtype="bfloat16", bos_token_id=0, eos_token_id=1
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    words = models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, unk_token="w2")
    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w1").save_pretrained(folder)

    sizes = dict(_saved_sizes(model))
    files: dict[str, str] = {}
    for number, tensors in enumerate(_random_shards(sizes)):
        save_file(tensors, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    read = {name: 2 * size.numel() for name, size in sizes.items() if config.tie_word_embeddings or "embed" not in name}
    experts = sum(size for name, size in read.items() if ".experts." in name)
    chosen: int = experts * shape.get("num_experts_per_tok", 0) // shape.get("num_experts", 1)
    return sum(read.values()) - experts + chosen


def _saved_sizes(model: Any) -> Iterator[tuple[str, torch.Size]]:
    """transformers stacks a layer's experts, which published checkpoints keep apart."""
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            yield name, parameter.shape
            continue
        stack, _, kind = name.rpartition(".")
        (experts, outputs, inputs), parts = parameter.shape, kind.split("_")[:-1]  # gate_up_proj, or down_proj
        for expert, part in itertools.product(range(experts), parts):
            yield f"{stack}.{expert}.{part}_proj.weight", torch.Size([outputs // len(parts), inputs])


def _random_shards(sizes: Mapping[str, torch.Size]) -> Iterator[dict[str, torch.Tensor]]:
    noise = (0.02 * torch.randn(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0))).bfloat16()
    shard: dict[str, torch.Tensor] = {}
    held = 0
    for number, (name, size) in enumerate(sizes.items()):
        if held > _SHARD_BYTES:
            yield shard
            shard, held = {}, 0
        held += 2 * size.numel()
        if len(size) == 1:
            shard[name] = torch.ones(size, dtype=torch.bfloat16)
        else:
            repeats = -(-size.numel() // _NOISE_LENGTH)
            shard[name] = noise.roll(number * 1009).repeat(repeats)[: size.numel()].view(size).clone()
    yield shard
