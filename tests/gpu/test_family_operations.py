"""Sinks, shared keys, latents, routing and the other families' operations, on the GPU kernels."""

import pytest
import tiny
from attention_families import family_model
from runners import assert_like, driver

ONE_LAYER = {"num_hidden_layers": 1}
CASES = {
    "gpt_oss": ONE_LAYER | {"layer_types": ["sliding_attention"]},
    "gemma4_text with shared KV": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention"] * 2,
        "num_kv_shared_layers": 1,
    },
    "gemma4_text with experts": ONE_LAYER | {"layer_types": ["full_attention"]},
    "olmo2": ONE_LAYER | {"hidden_act": "relu2"},
    "granite": ONE_LAYER,
    "ministral3": ONE_LAYER,
    "gpt_neox": ONE_LAYER,
    "deepseek_v3": ONE_LAYER | {"first_k_dense_replace": 0},
}


@pytest.mark.parametrize("name", CASES)
def test_equals_transformers(name):
    model, text = family_model(name, **CASES[name]), tiny.random_ids(23 if name in ("gpt_oss", "ministral3") else 6)
    model.set_attn_implementation("eager")
    with driver(model, kernels="triton", max_num_seqs=1, enforce_eager=name != "deepseek_v3") as native:
        [tokens] = native.run(text)
    assert_like(model, tokens, text)
