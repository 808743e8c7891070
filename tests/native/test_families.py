"""Each family and setting beside transformers, on tiny random models."""

import pytest
import tiny
import torch
import transformers
from checks import assert_greedy_like, bits, ids, one
from head_sizes import with_two_head_sizes
from runners import assert_like, driver
from safetensors.torch import load_file, save_file

from framework import LoadError, UnsupportedError, load_engine

GREEDY = {"temperature": 0, "max_tokens": 24, "logprobs": True, "ignore_eos": True}
PROMPTS = [ids(tiny.random_ids(length, length)) for length in (1, 17, 300)]
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
TRAINED = {"original_max_position_embeddings": 128}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


def assert_like_transformers(folder, prompts=PROMPTS, **options):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    with load_engine(folder, "native", dtype="float32", max_num_batched_tokens=100, **options) as engine:
        for response in engine.infer(prompts, GREEDY):
            assert_greedy_like(oracle, response)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 20}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 1}),
        ("llama", rope("linear", factor=4.0)),
        ("llama", rope("dynamic", factor=4.0)),
        ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
        ("llama", rope("yarn", factor=4.0, **TRAINED)),
        ("llama", rope("yarn", factor=4.0, beta_fast=8, mscale=1.2, mscale_all_dim=0.5, truncate=False, **TRAINED)),
        ("mistral", {"sliding_window": 20}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen2", WINDOWED),
        ("qwen3", {"head_dim": 16}),
        ("qwen3", {"head_dim": 16, "attention_bias": True, **WINDOWED}),
        *tiny.DISTINCTIVE.items(),
        ("gemma2", {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_moe", tiny.DISTINCTIVE["qwen3_moe"] | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
        ("qwen3_moe", tiny.DISTINCTIVE["qwen3_moe"] | {"decoder_sparse_step": 2, "attention_bias": True}),
        (
            "lfm2",
            {
                "layer_types": ["conv", "full_attention"],
                "block_auto_adjust_ff_dim": False,
                "tie_word_embeddings": False,
            },
        ),
        ("gpt2", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    ],
)
def test_equals_transformers(tmp_path, family, settings, kernels):
    assert_like_transformers(tiny.save(tmp_path, tiny.random_model(family, **settings)), kernels=kernels)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_layers_may_differ_in_their_head_size(monkeypatch, kernels):
    model, texts = with_two_head_sizes(monkeypatch), [tiny.random_ids(40), tiny.random_ids(19, 1)]
    with driver(model, kernels=kernels) as native:
        assert [group.spec.head_dim for group in native.loaded.cache.groups] == [16, 32]
        for tokens, text in zip(native.run(*texts), texts, strict=True):
            assert_like(model, tokens, text)


def test_gemma_3_with_a_vision_tower_runs_as_text(tmp_path):
    model = tiny.random_image_text_model(
        "gemma3", "gemma3_text", tiny.DISTINCTIVE["gemma3_text"], mm_tokens_per_image=4
    )
    assert_like_transformers(tiny.save(tmp_path, model))


def test_phi_3_with_a_long_context_in_its_older_spelling(tmp_path):
    folder = tiny.save(tmp_path, tiny.random_model("phi3"))
    tiny.edit_config(folder, rope_parameters=None, rope_theta=500.0, rope_scaling={"type": "su", **FACTORS}, **TRAINED)
    try:
        transformers.AutoConfig.from_pretrained(folder)
    except KeyError:
        pytest.skip("this release of transformers cannot read that spelling")
    assert_like_transformers(folder, PROMPTS[:2])
    assert_like_transformers(folder, PROMPTS[2:], max_model_len=512)


@pytest.mark.parametrize(
    ("family", "leftovers"),
    [
        ("gemma2", {"hidden_act": "gelu", "cache_implementation": "hybrid", "sliding_window_size": 4096}),
        (
            "gemma3_text",
            {
                "layer_types": None,
                "sliding_window_pattern": 2,
                "rope_parameters": None,
                "rope_theta": 900.0,
                "rope_local_base_freq": 40.0,
                "rope_scaling": None,
            },
        ),
        ("phi3", {"attention_bias": False, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}),
        ("qwen3_moe", {"max_window_layers": 48, "use_sliding_window": False, "num_experts": 19}),
        (
            "lfm2",
            dict.fromkeys(["block_dim", "conv_dim", "conv_dim_out"], 48)
            | dict.fromkeys(["block_use_swiglu", "block_use_xavier_init", "conv_use_xavier_init", "use_pos_enc"], True)
            | {"block_mlp_init_scale": 1.0, "block_out_init_scale": 1.0, "block_norm_eps": 1e-5, "num_heads": 4}
            | {"block_ff_dim": 72, "intermediate_size": 64, "tie_embedding": True, "theta": 1e6, "rope_theta": 1e6}
            | {"rope_parameters": None, "layer_types": None, "full_attn_idxs": [1]},
        ),
    ],
)
def test_the_settings_that_published_checkpoints_carry(tmp_path, family, leftovers):
    tiny.edit_config(tiny.save(tmp_path, tiny.distinctive_model(family)), **leftovers)
    assert_like_transformers(tmp_path, PROMPTS[1:2])


def test_longrope_takes_its_factors_from_max_model_len(tmp_path):
    folder = tiny.save(tmp_path, tiny.random_model(**rope("longrope", factor=4.0, **FACTORS, **TRAINED)))
    assert_like_transformers(folder, PROMPTS[:2])
    assert_like_transformers(folder, PROMPTS[2:], max_model_len=512)
    with load_engine(folder, "native") as engine:
        assert engine.info.max_model_len == 128


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_narrow_weights_stay_narrow(tmp_path, dtype):
    model = tiny.random_model().to(dtype)
    folder = tiny.save(tmp_path, model, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_like_transformers(folder)
    with load_engine(folder, "native", dtype="float32") as engine:
        assert engine.stats().weight_bytes == sum(2 * each.numel() for each in model.parameters() if each.dim() == 2)


def test_rope_settings_in_the_older_spelling(tmp_path):
    folder = tiny.save(tmp_path)
    tiny.edit_config(folder, rope_parameters=None, rope_theta=77, rope_scaling={"type": "linear", "factor": 2.0})
    assert_like_transformers(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        (rope("proportional"), "rope_type"),
        (rope("default", mrope_section=[2, 2, 2]), "mrope_section"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, settings, named):
    tiny.edit_config(tiny.save(tmp_path), **settings)
    with pytest.raises(UnsupportedError, match=named):
        load_engine(tmp_path, "native")


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def test_weights_that_do_not_match_the_config_are_refused(tmp_path):
    rewrite_weights(tiny.save(tmp_path), lambda tensors: tensors | {"model.layers.0.mlp.up_proj.bias": torch.ones(72)})
    with pytest.raises(UnsupportedError, match=r"up_proj\.bias"):
        load_engine(tmp_path, "native")
    tiny.edit_config(tmp_path, intermediate_size=80)
    with pytest.raises(LoadError, match=r"gate_proj.weight is \(72, 48\)"):
        load_engine(tmp_path, "native")


def test_the_engine_keeps_no_view_of_the_files(tmp_path):
    for kernels in ("auto", "reference"):
        with load_engine(tiny.save(tmp_path, tiny.random_model("gpt2")), "native", kernels=kernels) as engine:
            before = bits(one(engine, PROMPTS[0], **GREEDY))
            with (path := tmp_path / "model.safetensors").open("r+b") as file:
                file.write(bytes(path.stat().st_size))
            engine.flush_cache()
            assert bits(one(engine, PROMPTS[0], **GREEDY)) == before
