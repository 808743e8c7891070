"""LoRA adapters beside PEFT, in mixed batches, and those that are refused."""

import json

import pytest
import tiny
import torch
from runners import assert_like, driver
from safetensors.torch import load_file, save_file

from framework import InvalidRequestError, LoadError, UnsupportedError
from framework_native.kernels.choice import instruction_sets
from framework_native.models.adapter import read_adapter
from framework_native.models.sources import open_model
from framework_native.options import NativeOptions

# Together they are more than one band of a matmul.
TEXTS = [tiny.random_ids(length, length) for length in (40, 9, 41, 31)]
PATTERNS = {"use_rslora": True, "rank_pattern": {r"1\..*_proj": 19}, "alpha_pattern": {"v_proj": 2, "c_proj": 1}}
MODELS = [
    ("llama", {"attention_bias": True}, {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
    ("gpt2", {}, {"target_modules": ["c_proj"]}),
    ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    ("lfm2", tiny.DISTINCTIVE["lfm2"], {"target_modules": ["in_proj", "w3"]}),
]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def architecture_of(model):
    return open_model(model, NativeOptions()).architecture


@pytest.mark.parametrize(("family", "settings", "targets"), MODELS, ids=[case[0] for case in MODELS])
def test_a_mixed_batch_equals_peft_and_each_run_alone(tmp_path, family, settings, targets):
    model = tiny.random_model(family, **settings)
    first = tiny.random_adapter(tmp_path / "a", model)
    second = tiny.random_adapter(tmp_path / "b", model, 1, **PATTERNS, **targets)
    compiled = []
    for kernels, dtype in [
        ("reference", "float32"),
        *((each, "float32") for each in instruction_sets()),
        ("auto", "bfloat16"),
    ]:
        with driver(model, kernels=kernels, dtype=dtype, threads=None if kernels == "reference" else 3) as native:
            base = native.run(TEXTS[1])
            a, b = native.load_adapter(tmp_path / "a"), native.load_adapter(tmp_path / "b")
            texts = [{"ids": ids, "adapter": digest} for ids, digest in zip(TEXTS, (a, None, b, a), strict=True)]
            together = native.run(*texts)
            if kernels != "reference":
                assert together == [native.run(text)[0] for text in texts]
                assert together[1:2] == base
                native.runner.unload_adapter(a)
                assert native.run(texts[2]) == together[2:3]
                compiled += [together] * (dtype == "float32")
        for oracle, tokens, text in zip((first, model, second, first), together, texts, strict=True):
            assert_like(oracle, tokens, text, 1e-3 if dtype == "float32" else 0.15)
    assert compiled[0] == compiled[-1]


def test_an_adapter_outlives_an_update_that_widens_the_weights(tmp_path, model):
    oracle = tiny.random_adapter(tmp_path, model)
    with driver(tiny.nudged(model).bfloat16(), dtype="float32") as native:
        text = {"ids": TEXTS[1], "adapter": native.load_adapter(tmp_path)}
        native.update(model)
        assert_like(oracle, native.run(text)[0], text)


def edit(folder, config=None, change=None):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    if change:
        path = folder / "adapter_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | change
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def test_the_digest_follows_the_content_and_not_the_place(tmp_path, model):
    def digest(name, seed=0, **config):
        tiny.random_adapter(tmp_path / name, model, seed)
        edit(tmp_path / name, config)
        return read_adapter(tmp_path / name, architecture_of(model)).digest

    assert digest("a") == digest("b", lora_dropout=0.5)
    assert len({digest("a"), digest("a", 1), digest("a", lora_alpha=7), digest("a", use_rslora=True)}) == 4


@pytest.mark.parametrize(
    ("config", "change", "error", "named"),
    [
        ({"use_dora": True}, None, InvalidRequestError, "need .*lora_magnitude_vector"),
        ({"peft_type": "IA3"}, None, UnsupportedError, "IA3"),
        ({"init_lora_weights": "pissa"}, None, UnsupportedError, "pissa"),
        ({"alora_invocation_tokens": [5]}, None, UnsupportedError, "alora_invocation_tokens"),
        ({"r": 5}, None, InvalidRequestError, r"rank 5 make it \(5, "),
        ({"r": 0}, None, UnsupportedError, "ranks from 1"),
        ({"lora_alpha": "much"}, None, LoadError, "much"),
        (None, {f"{QUERY}.lora_B.weight": None}, InvalidRequestError, "only lora_A"),
        (None, {f"{QUERY}.lora_B.weight": torch.full((48, 4), torch.nan)}, InvalidRequestError, "NaN"),
        (None, {"base_model.model.lm_head.weight": torch.ones(2, 2)}, UnsupportedError, "lm_head.weight"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(tmp_path, model, config, change, error, named):
    tiny.random_adapter(tmp_path, model)
    edit(tmp_path, config, change)
    with pytest.raises(error, match=named):
        read_adapter(tmp_path, architecture_of(model))


@pytest.mark.parametrize("settings", [{"intermediate_size": 80}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_for_another_model_is_refused(tmp_path, model, settings):
    tiny.random_adapter(tmp_path, tiny.random_model(**settings), target_modules=["up_proj"])
    with pytest.raises((InvalidRequestError, UnsupportedError), match=r"another model|layers\.2\..* of this model"):
        read_adapter(tmp_path, architecture_of(model))


def test_a_vision_towers_part_is_refused_unless_it_is_zero(tmp_path):
    model = tiny.random_image_text_model("llava")
    tiny.random_adapter(tmp_path, model, target_modules=["q_proj"], init_lora_weights=True)
    assert len(read_adapter(tmp_path, architecture_of(model)).modules) == 2
    tiny.random_adapter(tmp_path, model, target_modules=["q_proj"])
    with pytest.raises(UnsupportedError, match="vision_tower"):
        read_adapter(tmp_path, architecture_of(model))


def test_missing_and_damaged_files_are_named(tmp_path, model):
    architecture = architecture_of(model)
    with pytest.raises(InvalidRequestError, match="neither a folder nor a hub id"):
        read_adapter(tmp_path / "absent", architecture)
    with pytest.raises(LoadError, match=r"adapter_config\.json is missing"):
        read_adapter(tmp_path, architecture)
    tiny.random_adapter(tmp_path, model)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(LoadError, match="cannot load the adapter"):
        read_adapter(tmp_path, architecture)


def test_both_files_of_a_hub_id_come_from_one_commit(tmp_path, model, monkeypatch):
    tiny.random_adapter(commit := tmp_path / "c0ffee", model)
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda repo, name, revision=None: asked.append((repo, revision)) or str(commit / name),
    )
    architecture = architecture_of(model)
    assert read_adapter("owner/name", architecture).digest == read_adapter(commit, architecture).digest
    assert asked[0] == ("owner/name", None)
    assert set(asked[1:]) == {("owner/name", "c0ffee")}
