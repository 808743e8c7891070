"""The model that answers is the one that a checkpoint's files describe."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from checks import one
from safetensors.torch import load_file, save_file
from scripted import ScriptedEngine

from framework import InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.backend import Checkpoint, LocalOptions

IDS = tiny.random_ids(60)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
KEY = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def assert_is(engine, model):
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)[range(59), IDS[1:]]
    (score,) = engine.score([(IDS[:1], IDS[1:])])
    assert [token.logprob for token in score.tokens] == pytest.approx(expected.tolist(), abs=1e-3)


def assert_runs(folder, backend, model, **options):
    with load_engine(folder, backend, **options) as engine:
        assert_is(engine, model)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_beside_the_weights_is_applied(tmp_path, backend, family):
    tiny.save(tmp_path, tiny.random_model(family).bfloat16())
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    assert_runs(tmp_path, backend, tiny.random_adapter(tmp_path, base), dtype="float32")


def test_an_update_takes_the_adapter_in_its_folder_and_drops_it_again(folder, copy, backend):
    adapted = tiny.random_adapter(copy, tiny.random_model())
    with load_engine(folder, backend) as engine:
        for source, model in ((copy, adapted), (folder, tiny.random_model())):
            engine.update_weights(source)
            assert_is(engine, model)


def test_an_adapter_that_native_cannot_apply_goes_to_transformers(copy):
    assert_runs(copy, "auto", tiny.random_adapter(copy, tiny.random_model(), init_lora_weights="olora"))


def test_an_adapter_without_its_weights_is_refused(copy, backend):
    (copy / "adapter_config.json").write_text("{}")
    with pytest.raises(LoadError, match=r"without adapter_model\.safetensors"):
        load_engine(copy, backend)


def test_two_models_in_one_folder_are_refused(copy, backend):
    newer = tiny.nudged(tiny.random_model())
    torch.save(newer.state_dict(), copy / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"model\.safetensors and pytorch_model\.bin are two models"):
        load_engine(copy, backend)
    old = (copy / "model.safetensors").read_bytes()
    newer.save_pretrained(copy, max_shard_size="50KB")
    (copy / "model.safetensors").write_bytes(old)
    with pytest.raises(LoadError, match=r"index\.json and model\.safetensors are two models"):
        load_engine(copy, backend)
    (copy / "model.safetensors.index.json").unlink()
    with pytest.raises(LoadError, match=r"model\.safetensors and model-00001.* are two models"):
        load_engine(copy, backend)


def test_copies_and_leftovers_of_one_model_are_harmless(copy, backend):
    model, single = tiny.random_model(), (copy / "model.safetensors").read_bytes()
    model.save_pretrained(copy, max_shard_size="50KB")
    (copy / "model.safetensors").write_bytes(single)
    torch.save({key: tensor.half() for key, tensor in model.state_dict().items()}, copy / "pytorch_model.bin")
    assert_runs(copy, backend, model)
    (copy / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1")
    for shard in copy.glob("model-*"):
        shard.unlink()
    assert_runs(copy, backend, model)


@pytest.mark.parametrize("own", ["a.safetensors", "z.safetensors"])
def test_the_index_beats_a_stray_tensor(copy, backend, own):
    tensors = {key: tensor.clone() for key, tensor in load_file(copy / "model.safetensors").items()}
    (copy / "model.safetensors").unlink()
    save_file({KEY: tensors[KEY]}, copy / own)
    save_file(tensors | {KEY: -tensors[KEY]}, copy / "m.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "m.safetensors") | {KEY: own}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_runs(copy, backend, tiny.random_model())
    with pytest.raises(UnsupportedError, match="two shards"):
        Checkpoint(copy, LocalOptions()).require_plain()


def test_the_config_may_name_the_weights(copy, backend):
    newer = tiny.nudged(tiny.random_model())
    save_file(newer.state_dict(), copy / "newer.safetensors")
    tiny.edit_config(copy, transformers_weights="newer.safetensors")
    assert_runs(copy, backend, newer)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model.", "module._orig_mod.base_model.model."])
def test_wrappers_prefixes_are_no_part_of_a_name(copy, backend, prefix):
    model = tiny.random_model()
    save_file({prefix + key: each for key, each in model.state_dict().items()}, copy / "model.safetensors")
    assert_runs(copy, backend, model)


@pytest.mark.parametrize("form", ["single", "sharded", "legacy"])
def test_pytorchs_own_format(tmp_path, backend, form):
    model = tiny.random_model(tie_word_embeddings=True)
    (tiny.save(tmp_path, model) / "model.safetensors").unlink()
    tensors = {f"module.{key}": each for key, each in model.state_dict().items()}
    files = {key: f"{place % 2}.bin" if form == "sharded" else "pytorch_model.bin" for place, key in enumerate(tensors)}
    for file in set(files.values()):
        own = {key: each for key, each in tensors.items() if files[key] == file}
        torch.save(own, tmp_path / file, _use_new_zipfile_serialization=form != "legacy")
    if form == "sharded":
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert_runs(tmp_path, backend, model)


def test_a_pickle_is_loaded_as_weights_only(copy, backend):
    (copy / "model.safetensors").unlink()
    torch.save(tiny.random_model(), copy / "pytorch_model.bin")  # a whole model, whose classes a load would run
    with pytest.raises(LoadError, match="objects other than tensors"):
        load_engine(copy, backend)


def test_layers_that_the_config_leaves_out_are_refused(copy):
    tiny.edit_config(copy, num_hidden_layers=1)
    with pytest.raises(LoadError, match=r"no place for its tensor model\.layers\.1\."):
        load_engine(copy)


@pytest.mark.parametrize("scheme", [None, {"quant_method": "newer"}])
@pytest.mark.parametrize(("dtype", "scales"), [(torch.int8, "SCB"), (torch.float8_e4m3fn, "scale")])
def test_codes_are_never_taken_for_weights(copy, scheme, dtype, scales):
    tensors = {key: each.clone() for key, each in load_file(copy / "model.safetensors").items()}
    codes = {KEY: (tensors[KEY] * 100).to(dtype)}
    with load_engine(copy, "transformers") as engine, pytest.raises(InvalidRequestError, match=KEY):
        engine.update_weights(codes)
    save_file(tensors | codes | {KEY.replace("weight", scales): torch.tensor(0.01)}, copy / "model.safetensors")
    tiny.edit_config(copy, **{"quantization_config": scheme} if scheme else {})
    with pytest.raises(LoadError, match=f"{KEY} is quantised.*{scales}"):
        load_engine(copy)


def with_rope(**parameters):
    return tiny.random_model(rope_parameters={"rope_type": "default", "rope_theta": 1e6} | parameters)


def test_added_rope_scaling_keeps_theta(tmp_path, backend):
    tiny.edit_config(tiny.save(tmp_path, with_rope()), rope_scaling={"type": "yarn"} | YARN)
    assert_runs(tmp_path, backend, with_rope(**YARN))


def test_linear_scaling_lengthens_the_context_when_asked(tmp_path, backend):
    model = tiny.random_model(max_position_embeddings=32, rope_scaling={"rope_type": "linear", "factor": 2.0})
    with load_engine(tiny.save(tmp_path, model), backend) as engine:
        assert engine.info.max_model_len == 32
    with load_engine(tmp_path, backend, max_model_len=64) as engine:
        assert_is(engine, model)
    with pytest.raises(InvalidRequestError, match="context is 64"):
        load_engine(tmp_path, backend, max_model_len=65)


def test_dynamic_scaling_goes_to_transformers_and_no_text_affects_another(tmp_path):
    def fresh():  # a model remembers its longest text
        return tiny.random_model(max_position_embeddings=32, rope_scaling={"rope_type": "dynamic", "factor": 2.0})

    prompts = [IDS[:length] for length in (50, 41, 40, 32, 28)]
    with load_engine(tiny.save(tmp_path, fresh()), max_model_len=64) as engine:
        assert engine.info.backend == "transformers"
        settings = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True}
        responses = engine.infer([{"prompt_token_ids": ids} for ids in prompts], settings)
        (whole,) = engine.infer([{"prompt_token_ids": IDS}], {"max_tokens": 0, "prompt_logprobs": 0})
    at_once = fresh()(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)[range(59), IDS[1:]]
    assert [token.logprob for token in whole.prompt_logprobs[1:]] == pytest.approx(at_once.tolist(), abs=1e-3)
    for ids, response in zip(prompts, responses, strict=True):
        settings = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        output = fresh().generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False, **settings)
        expected = [logits.log_softmax(-1).max().item() for logits in output.logits]
        assert [token.logprob for token in response.choices[0].logprobs.content] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("at_top", [False, True])
def test_added_rope_scaling_reaches_a_nested_decoder(tmp_path, at_top):
    config = transformers.LlavaConfig(text_config=with_rope().config.to_dict()).to_dict()
    (config if at_top else config["text_config"])["rope_scaling"] = YARN
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint(tmp_path, LocalOptions()).config().text_config.rope_parameters == YARN | {"rope_theta": 1e6}


def test_added_rope_scaling_leaves_windowed_layers_alone(tmp_path):
    config = transformers.Gemma3TextConfig(rope_theta=5e5, rope_local_base_freq=50.0)
    config.save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, rope_scaling=YARN)
    assert Checkpoint(tmp_path, LocalOptions()).config().rope_parameters == {
        "full_attention": YARN | {"rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }


@pytest.mark.parametrize("added", [{"rope_theta": 5e5}, {"rope_scaling": YARN | {"factor": 8.0}}])
def test_rope_settings_that_disagree_are_refused(tmp_path, added):
    tiny.edit_config(tiny.save(tmp_path, with_rope(**YARN)), **added)
    with pytest.raises(LoadError, match=r"but rope_parameters\..*keep one"):
        load_engine(tmp_path)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_read(folder, copy, name):
    (copy / name).write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    with pytest.raises(LoadError, match="different chat templates"):
        load_engine(copy)
    (copy / "chat_template.jinja").unlink()
    for model, options in ((copy, {}), (folder, {"tokenizer": copy})):
        with load_engine(model, **options) as engine:
            assert engine.detokenize(one(engine, "Hi", max_tokens=1).prompt_token_ids) == "Q: Hi"


def test_sampling_defaults_in_an_older_config(copy):
    (copy / "generation_config.json").unlink()
    tiny.edit_config(copy, temperature=0.6, top_p=0.9, top_k=50, do_sample=False)
    with load_engine(copy) as engine:
        config = one(engine, "Hi", max_tokens=1).config
    assert (config.temperature, config.top_p, config.top_k) == (0.6, 0.9, 0)


def test_eos_comes_from_the_config_where_the_generation_config_has_none(tmp_path):
    tiny.edit_config(tiny.save(tmp_path, generation={"top_p": 0.9}), eos_token_id=[tiny.EOS, tiny.USER])
    with load_engine(tmp_path) as engine:
        assert one(engine, "Hi", max_tokens=4, logit_bias={tiny.USER: 100}).choices[0].token_ids == [tiny.USER]


def test_a_classifier_or_an_embedder_writes_no_text(copy, tmp_path, backend):
    config = tiny.random_model(tie_word_embeddings=True, num_labels=1).config
    classifier = tiny.save(tmp_path / "classifier", transformers.LlamaForSequenceClassification(config))
    with load_engine(classifier, backend) as engine, pytest.raises(UnsupportedError, match="cannot generate"):
        engine.infer(["Hi"])
    tiny.edit_config(classifier, architectures=["LlamaForQuestionAnswering"])
    with pytest.raises(UnsupportedError, match="LlamaForQuestionAnswering"):
        load_engine(classifier, backend)
    (copy / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling"}]))
    with pytest.raises(UnsupportedError, match="sentence-transformers"):
        load_engine(copy, backend)


def test_a_wrapped_state_dict_or_a_second_adapter_is_another_model(copy):
    newer = {f"_orig_mod.{key}": tensor for key, tensor in tiny.nudged(tiny.random_model()).state_dict().items()}
    torch.save(newer, copy / "pytorch_model.bin")
    with pytest.raises(LoadError, match="are two models"):
        load_engine(copy)
    (copy / "pytorch_model.bin").unlink()
    tiny.random_adapter(copy, tiny.random_model())
    tensors = load_file(copy / "adapter_model.safetensors")
    torch.save({key: -tensor for key, tensor in tensors.items()}, copy / "adapter_model.bin")
    with pytest.raises(LoadError, match=r"adapter_model\.bin are two models"):
        load_engine(copy)


def test_a_templates_byte_order_mark_is_no_part_of_it(copy):
    (copy / "chat_template.jinja").write_text(tiny.TEMPLATE, encoding="utf-8-sig")
    assert Checkpoint(copy, LocalOptions()).tokenizer().chat_template == tiny.TEMPLATE


def test_the_fingerprint_has_how_special_tokens_are_split():
    plain, split = (ScriptedEngine(tokenizer=tiny.byte_tokenizer(split_special_tokens=each)) for each in (False, True))
    assert plain.fingerprint()["split_special_tokens"] != split.fingerprint()["split_special_tokens"]
