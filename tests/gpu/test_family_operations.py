"""Sinks, shared keys, latents, routing and the other families' operations, on the GPU kernels."""

import pytest
import tiny
from attention_families import dense_projections, family_model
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


@pytest.mark.parametrize("name", ["gemma4_text with shared KV", "deepseek_v3"])
def test_in_16_bits_with_an_adapter(tmp_path, name):
    model, text = family_model(name, **CASES[name]), tiny.random_ids(3)
    adapted = tiny.random_adapter(tmp_path, model, target_modules=dense_projections(model))
    with driver(model, dtype="float16", batch_invariant=True, max_num_seqs=1, enforce_eager=True) as native:
        [tokens] = native.run({"ids": text, "adapter": native.load_adapter(tmp_path)})
    assert_like(adapted, tokens, text, tolerance=0.05)


def test_sinks_keep_a_model_from_xformers():
    with driver(family_model("gpt_oss", **CASES["gpt_oss"]), dtype="float16", enforce_eager=True) as native:
        assert native.loaded.kernels == "triton" and "sinks" in native.loaded.warnings[0]
