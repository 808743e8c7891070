"""Quantised checkpoints, as each format's own tool writes them, beside transformers on the dequantised weights."""

import json
import pickle
from unittest import mock

import pytest
import quantised
import tiny
import torch
import transformers
from attention_families import family_model
from checks import assert_greedy_like, bits, ids, one
from runners import driver
from safetensors.torch import save_file
from seeing import asking, assert_like_transformers, drawn, oracle_inputs
from thread_ranks import on_thread_ranks
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vision_families import save_family

from framework import InferRequest, LoadError, UnsupportedError, load_engine
from framework_native.models import safetensors_file
from framework_native.models.sources import open_model
from framework_native.options import NativeOptions

PROMPTS = [ids(tiny.random_ids(length, length)) for length in (1, 9, 40)]
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": True, "ignore_eos": True}
DOWN = "model.layers.0.mlp.down_proj"
FP8 = {"quant_method": "fp8", "weight_block_size": None}


def answers(engine, requests=PROMPTS):
    return engine.infer(requests, GREEDY, use_tqdm=False)


def assert_runs_like(model, folder):
    with load_engine(folder, dtype="float32", enable_prefix_caching=False) as engine:
        assert engine.info.backend == "native"
        together = answers(engine)
        assert [bits(answers(engine, [each])[0]) for each in PROMPTS] == list(map(bits, together))
    for response in together:
        assert_greedy_like(model, response)


def dequantised(folder, expected):
    model, weights = quantised.base_model(), open_model(folder, NativeOptions()).weights
    entries = pickle.loads(pickle.dumps(weights)).unread  # as ranks get them
    for module, sums in expected.items():
        entry = entries[module.removeprefix("model.") + ".weight"]
        assert entry.quantised
        torch.testing.assert_close(quantised.sums(entry.read()), sums, atol=2e-6, rtol=0)
        model.get_submodule(module).weight.data = entry.read()
    return model


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    if weights := changes.pop("weights", None):
        settings["config_groups"]["group_0"]["weights"] |= weights
    tiny.edit_config(folder, quantization_config=settings | changes)


@pytest.mark.parametrize("name", quantised.RECORDED)
def test_a_format_has_its_own_tools_values(tmp_path, name):
    assert_runs_like(dequantised(tmp_path, quantised.save_recorded(tmp_path, name)), tmp_path)


def to_fp8(folder, transposed=(), kind=transformers.AutoModelForCausalLM):
    """With a scale for each output of every projection. Returns transformers' model of the rounded weights."""

    def is_projection(key):
        return key.endswith(("proj.weight", "_proj", "embed_tokens.weight", "lm_head.weight", *transposed))

    def round_to_fp8(tensors):
        for key in [key for key, each in tensors.items() if each.ndim in (2, 3) and is_projection(key)]:
            turn = (lambda each: each.T) if key.endswith(transposed) else (lambda each: each)
            scale = turn(tensors[key]).abs().amax(-1, keepdim=True) / 448
            codes = (turn(tensors[key]) / scale).to(torch.float8_e4m3fn)
            packed.update({key: codes, f"{key}_scale": scale})
            tensors[key] = turn(codes.float() * scale)

    packed = {}
    quantised.rewrite(folder, round_to_fp8)
    rounded = kind.from_pretrained(folder, attn_implementation="eager")
    rounded.load_state_dict({key: each.clone() for key, each in rounded.state_dict().items()}, assign=True)
    quantised.rewrite(folder, lambda tensors: tensors.update(packed))
    tiny.edit_config(folder, quantization_config=FP8)
    return rounded


@pytest.mark.parametrize(
    ("family", "transposed"),
    [
        ("deepseek_v3", ()),  # which also multiplies by the transpose of a matrix
        ("qwen2_moe", ()),  # all the experts in one tensor
        ("phi3", ()),  # fused modules
        ("gpt2", ("c_attn.weight", "c_proj.weight", "c_fc.weight")),
    ],
)
def test_families_whose_matrices_are_arranged_otherwise(tmp_path, family, transposed):
    model = tiny.random_model(family) if family in ("phi3", "gpt2") else family_model(family)
    tiny.save(tmp_path, model, save_original_format=family != "qwen2_moe")
    assert_runs_like(to_fp8(tmp_path, transposed), tmp_path)


def test_gpt_oss_in_mxfp4(tmp_path, monkeypatch):
    model, generator = family_model("gpt_oss", hidden_size=64, intermediate_size=64), torch.Generator().manual_seed(0)
    model.set_attn_implementation("eager")

    def pack(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(118, 122, shape, dtype=torch.uint8, generator=generator)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    quantised.rewrite(tiny.save(tmp_path, model), pack)
    tiny.edit_config(tmp_path, quantization_config=transformers.Mxfp4Config().to_dict())
    assert_runs_like(model, tmp_path)
    assert_ranks_agree(monkeypatch, tmp_path)


def assert_ranks_agree(monkeypatch, folder):
    def run(ranks):
        with driver(folder, tensor_parallel_size=ranks, threads=1) as native:
            return native.run(tiny.random_ids(20))

    assert on_thread_ranks(monkeypatch, 3, lambda: run(3)) == [run(1)] * 3


def test_ranks_have_the_bits_of_one(tmp_path, monkeypatch):
    quantised.save_recorded(tmp_path, "gptq-4-ordered")
    assert_ranks_agree(monkeypatch, tmp_path)


def test_an_image_text_model_whose_tower_is_quantised_too(tmp_path):
    _, processor = save_family(tmp_path, "qwen3_vl")
    model = to_fp8(tmp_path, kind=transformers.AutoModelForImageTextToText)
    messages, images = asking(drawn("red", (48, 24)), "What is it?")
    with load_engine(tmp_path, "native", dtype="float32") as engine:
        response = one(engine, InferRequest(messages, images=images), **GREEDY)
    assert_like_transformers(model, oracle_inputs(processor, messages, images), response)


def test_an_adapter_acts_on_top_and_the_weights_cannot_be_replaced(tmp_path):
    folder = tmp_path / "model"
    model = dequantised(folder, quantised.save_recorded(folder, "gptq-4-ordered"))
    adapted = tiny.random_adapter(tmp_path / "adapter", model, target_modules=["k_proj", "down_proj"])
    with load_engine(folder, "native") as engine:
        assert (engine.info.dtype, engine.info.quantization, engine.info.not_rounded) == ("float32", "gptq", [])
        for refused in (lambda: engine.update_weights(quantised.base_model()), lambda: engine.sleep(level=2)):
            with pytest.raises(UnsupportedError, match="quantised checkpoint"):
                refused()
        engine.sleep()
        engine.wake()
        engine.load_adapter("one", tmp_path / "adapter")
        assert_greedy_like(adapted, answers(engine, [InferRequest(prompt_token_ids=[5, 6, 7], adapter="one")])[0])
    with (
        load_engine(tiny.save(tmp_path / "floats", quantised.base_model()), "native") as engine,
        pytest.raises(UnsupportedError, match="is quantised"),
    ):
        engine.update_weights(folder)


def test_a_long_header_is_not_parsed_for_each_tensor(tmp_path, monkeypatch):
    save_file({str(number): torch.full((4,), number) for number in range(500)}, path := tmp_path / "many.safetensors")
    entries, opening = list(safetensors_file.safetensors_entries(path)), mock.Mock(wraps=safetensors_file.safe_open)
    monkeypatch.setattr(safetensors_file, "safe_open", opening)
    assert all(entry.read().tolist() == [int(entry.key)] * 4 for entry in entries)
    assert opening.call_count == 1


def test_a_large_tensor_keeps_no_pages_of_the_small_ones_before_it(tmp_path):
    save_file({"large": torch.zeros(4096), "small": torch.zeros(4)}, path := tmp_path / "two.safetensors")
    large, small = safetensors_file.safetensors_entries(path)
    assert len({each.untyped_storage().data_ptr() for each in [small.read(), small.read(), large.read()]}) == 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("awq-8-gptqmodel", {"meta": None}),
        ("awq-4", {"dynamic": {"+:.*down_proj": {"bits": 8}}}),
        ("auto-round-4-asymmetric", {"packing_format": "auto_round:auto_awq", "bits": 8}),
    ],
)
def test_the_order_of_awqs_8_bits_is_never_guessed(tmp_path, name, changes):
    quantised.save_recorded(tmp_path, name)
    edit_settings(tmp_path, **changes)
    with pytest.raises(LoadError, match="8 bits in different orders"):
        load_engine(tmp_path)


def test_mlxs_format_is_named(tmp_path):
    settings = {"bits": 4, "group_size": 64}
    tiny.edit_config(tiny.save(tmp_path), quantization=settings, quantization_config=settings)
    with pytest.raises(LoadError, match="MLX"):
        load_engine(tmp_path)


def test_settings_under_their_earlier_name(tmp_path):
    model = dequantised(tmp_path, quantised.save_recorded(tmp_path, "compressed-w8a8"))
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace("quantization_config", "compression_config"))
    assert_runs_like(model, tmp_path)


def test_info_says_what_is_not_rounded(tmp_path):
    quantised.save_recorded(tmp_path, "compressed-fp8-tensor")
    edit_settings(tmp_path, kv_cache_scheme={"num_bits": 8, "type": "float"})
    quantised.rewrite(tmp_path, lambda tensors: tensors.update({"model.layers.0.self_attn.k_scale": torch.ones(1)}))
    with load_engine(tmp_path, "native") as engine:
        assert engine.info.quantization == "compressed-tensors fp8"
        assert engine.info.not_rounded == ["activations", "KV cache"]


def test_a_bias_that_the_model_lacks_must_be_zero(tmp_path):
    model = dequantised(tmp_path, quantised.save_recorded(tmp_path, "gptq-4-v2"))
    quantised.rewrite(tmp_path, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(64)}))
    assert_runs_like(model, tmp_path)
    quantised.rewrite(tmp_path, lambda tensors: tensors[f"{DOWN}.bias"][5].fill_(1))
    with pytest.raises(UnsupportedError, match=r"down_proj\.bias"):
        load_engine(tmp_path, "native")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq-4", {"quant_method": "aqlm"}, "quant_method is 'aqlm'"),
        ("awq-4", {"version": "gemv"}, "version='gemv'"),
        ("gptq-4-v2", {"bits": 3}, "bits=3"),
        ("gptq-4-v2", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-4-v2", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("fp8-blocks", {"fmt": "e5m2"}, "fmt='e5m2'"),
        ("compressed-w4a16", {"format": "dense", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, "'dense'"),
        ("compressed-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("compressed-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("compressed-mxfp4", {"weights": {"strategy": "tensor_group"}}, "strategy='tensor_group'"),
    ],
)
def test_an_unknown_scheme_is_refused_before_the_weights_are_opened(tmp_path, name, changes, named):
    quantised.save_recorded(tmp_path, name)
    edit_settings(tmp_path, **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UnsupportedError, match=named):
        load_engine(tmp_path, "native")


@pytest.mark.parametrize("name", quantised.RECORDED)
def test_a_tensor_that_is_missing_or_cut_short_is_named_from_the_headers(tmp_path, name):
    quantised.save_recorded(tmp_path, name)
    path, whole = tmp_path / "model.safetensors", {}
    quantised.rewrite(tmp_path, whole.update)
    saved = path.read_bytes()
    spare = ("input_scale", "weight_format", *(() if "ordered" in name else ("g_idx",)))
    for key in [key for key in whole if key.startswith(DOWN) and not key.endswith(spare)]:
        for replacement in ({}, {key: torch.atleast_1d(whole[key])[:-1]}):
            path.write_bytes(saved)
            quantised.rewrite(tmp_path, lambda tensors, k=key, new=replacement: (tensors.pop(k), tensors.update(new)))
            with pytest.raises(LoadError, match=r"(k|down)_proj"):
                open_model(tmp_path, NativeOptions())


@pytest.mark.parametrize(
    ("name", "tensor", "value", "named"),
    [
        ("gptq-4-ordered", "g_idx", 99, "g_idx"),
        ("awq-4", "scales", torch.inf, "not a finite number"),
        ("fp8-tensor", "weight", torch.nan, "not a number"),
        ("compressed-mxfp4", "weight_scale", 255, "not a finite number"),
        ("compressed-w4a16", "weight_shape", 2**40, "weight_packed"),
        ("bitsandbytes-nf4", "weight.quant_state.bitsandbytes__nf4", 0, "does not describe a matrix"),
    ],
)
def test_a_damaged_value_is_refused(tmp_path, name, tensor, value, named):
    quantised.save_recorded(tmp_path, name)
    quantised.rewrite(tmp_path, lambda tensors: tensors[f"{DOWN}.{tensor}"].view(-1)[0].fill_(value))
    with pytest.raises(LoadError, match=f"down_proj.*{named}"):
        load_engine(tmp_path)
