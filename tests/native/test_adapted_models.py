"""An adapter as the model, where it meets quantised weights, images and the hub."""

from unittest import mock

import huggingface_hub
import pytest
import quantised
import seeing
import tiny
import torch
import transformers
from adapter_kinds import IDS, expected, lora, saved_kind, scores, trained
from huggingface_hub.errors import RemoteEntryNotFoundError

from framework import InferRequest, load_engine
from framework_native.models.sources import open_model
from framework_native.options import NativeOptions


@pytest.mark.parametrize("form", ["bitsandbytes-nf4", "gptq-4-ordered", "fp8-blocks"])
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_quantised_base_stays_packed(tmp_path, form, use_dora):
    quantised.save_recorded(folder := tmp_path / "base", form)
    stored, base = open_model(folder, NativeOptions()).weights.unread, quantised.base_model()
    names = [f"{module.removeprefix('model.')}.weight" for module in quantised.MODULES]
    for name in names:
        base.model.get_parameter(name).data = stored[name].read()
    base.name_or_path = str(folder)
    oracle = trained(tmp_path / "adapter", base, lora(use_dora=use_dora), save_embedding_layers=False)
    adapted = open_model(tmp_path / "adapter", NativeOptions()).weights.unread
    assert not any(isinstance(adapted[name].read_matrix(), torch.Tensor) for name in names)
    with load_engine(tmp_path / "adapter", "native", dtype="float32") as engine:
        assert scores(engine, (IDS, None)) == [expected(oracle)]


def test_lora_leaves_the_base_in_16_bits(tmp_path):
    folder = tiny.save(tmp_path / "base", tiny.random_model().bfloat16())
    trained(tmp_path / "adapter", transformers.AutoModelForCausalLM.from_pretrained(folder), lora())
    assert open_model(tmp_path / "adapter", NativeOptions()).weights.matrix_dtypes == {torch.bfloat16}


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_a_vision_tower_is_adapted_too(tmp_path, family, backend):
    _, processor = seeing.save_seeing_model(tmp_path / "base", family)
    base = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    config = lora(target_modules=["q_proj", "fc1"], modules_to_save=["linear_1", "modality_projection"])
    oracle = trained(tmp_path / "adapter", base, config)
    messages, images = seeing.asking(seeing.drawn("red"), "What?")
    with load_engine(tmp_path / "adapter", backend) as engine:
        settings = {"max_tokens": 2, "temperature": 0, "logprobs": True}
        (response,) = engine.infer([InferRequest(messages, images=images)], settings)
    seeing.assert_like_transformers(oracle, seeing.oracle_inputs(processor, messages, images), response)


def test_a_hub_id_is_a_model(tmp_path, monkeypatch):
    oracle = saved_kind(tmp_path, "tied-head")
    commit = (tmp_path / "adapter").rename(tmp_path / "c0ffee")

    def download(repository, name, revision=None):
        assert (repository, revision) in (("owner/tuned", "v1"), ("owner/tuned", "c0ffee"))
        if not (commit / name).exists():
            raise RemoteEntryNotFoundError(name, response=mock.Mock(status_code=404, headers={}))
        return str(commit / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with load_engine("owner/tuned", revision="v1") as engine:
        assert scores(engine, (IDS, None)) == [expected(oracle)]
        facts = engine.fingerprint()
    assert (facts["model"], facts["revision"], facts["base_weights"][:7]) == ("owner/tuned", "c0ffee", "sha256:")
