"""A model whose layers differ in their head size, which no bundled family has."""

import tiny

from framework_native.describing import PerLayer, SelfAttention
from framework_native.models import descriptions


def with_two_head_sizes(monkeypatch):
    """A GPT-2 whose second layer has half as many heads, of twice the size. Native is told so for this test."""
    model, describe = tiny.random_model("gpt2", n_embd=64, scale_attn_weights=False), descriptions.gpt2
    model.transformer.h[1].attn.head_dim = 32
    sizes = {"query_heads": PerLayer([4, 2]), "kv_heads": PerLayer([4, 2]), "head_dim": PerLayer([16, 32])}
    monkeypatch.setattr(descriptions, "gpt2", lambda *given: describe(*given).replace_blocks(SelfAttention, **sizes))
    return model
