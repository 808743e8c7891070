"""Each kind of adapter that peft saves, as the model and by name, beside peft."""

import copy
import json
import shutil

import peft
import pytest
import tiny
import torch
import transformers
from adapter_kinds import IDS, KINDS, NEW, expected, lora, saved_kind, scores, trained
from safetensors.torch import load_file, save_file

from framework import InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.pipeline.loading.adapter_files import AdapterFiles

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on tied and resized embeddings


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_a_model(tmp_path, kind):
    oracle, ids = saved_kind(tmp_path, kind), [*IDS, *(NEW + NEW if KINDS[kind][2] > 0 else [])]
    with load_engine(tmp_path / "adapter", "transformers") as engine:
        assert scores(engine, (ids, None)) == [expected(oracle, ids)]
    with load_engine(tmp_path / "adapter", "native", enable_prefix_caching=False) as engine:
        (alone,) = scores(engine, (ids, None))
        assert alone == expected(oracle, ids)
        assert scores(engine, (IDS[::-1], None), (ids, None), (IDS[:5], None))[1] == alone


@pytest.mark.parametrize("kind", [kind for kind, (_, _, added, _) in KINDS.items() if not added])
def test_a_named_adapter_on_transformers_changes_no_other_request(tmp_path, kind):
    oracle = saved_kind(tmp_path, kind)
    with load_engine(tmp_path / "base", "transformers") as engine:
        base = scores(engine, (IDS, None))
        engine.load_adapter("saved", tmp_path / "adapter")
        engine.load_adapter("held", oracle)
        together = scores(engine, (IDS, "saved"), (IDS, None), (IDS, "held"))
    assert together == [expected(oracle), *base, expected(oracle)]


@pytest.mark.parametrize(
    ("kind", "backend", "named"),
    [
        ("dora-transposed", "native", "use_dora"),
        ("copies", "native", "modules_to_save"),
        ("own-biases", "native", "trained bias"),
        ("lora-bias", "native", "lora_bias"),
        ("experts", "native", "experts"),
        ("tokens", "native", "trainable_token_indices"),
        ("tokens-added", "transformers", f"has {tiny.VOCAB + 2} tokens"),
    ],
)
def test_a_refusal_names_the_way_that_works(tmp_path, kind, backend, named):
    oracle = saved_kind(tmp_path, kind)
    with load_engine(tmp_path / "base", backend) as engine:
        for source in (tmp_path / "adapter", oracle):
            with pytest.raises(UnsupportedError, match=f"{named}.*folder as the model"):
                engine.load_adapter("a", source)


def test_added_tokens_need_weights_from_somewhere(tmp_path, backend):
    oracle = saved_kind(tmp_path, "tokens-added", save_embedding_layers=False)
    with load_engine(tmp_path / "adapter", backend) as engine:
        assert scores(engine, (IDS + NEW, None)) == [expected(oracle, IDS + NEW)]
    tiny.save(tmp_path / "base", tiny.random_model())  # whose head is not tied, so nothing gives it the new rows
    with pytest.raises(InvalidRequestError, match="save_embedding_layers=True"):
        load_engine(tmp_path / "adapter", backend)


def test_lora_on_each_expert_as_earlier_releases_saved_it(tmp_path, backend):
    model = tiny.distinctive_model("mixtral")
    folder, tensors, generator = tiny.save(tmp_path / "base", model), {}, torch.Generator().manual_seed(0)
    for key, weight in load_file(folder / "model.safetensors").items():
        if ".experts." in key:
            for half, shape in (("A", (4, weight.shape[1])), ("B", (weight.shape[0], 4))):
                tensors[f"base_model.model.{key[:-7]}.lora_{half}.weight"] = torch.randn(shape, generator=generator) / 9
    lora(target_modules=["w1", "w2", "w3"], base_model_name_or_path=str(folder)).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    oracle = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    with load_engine(tmp_path, backend) as engine:
        assert scores(engine, (IDS, None)) == [expected(oracle)] != [expected(model)]


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.IA3Config(task_type="CAUSAL_LM"),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["ia3", "prompt", "prefix"],
)
def test_other_methods_run_on_transformers(tmp_path, folder, config):
    oracle = trained(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(folder), config())
    with load_engine(tmp_path) as engine:
        assert scores(engine, (IDS, None)) == [expected(oracle)]
    with load_engine(folder, "transformers") as engine:
        engine.load_adapter("a", tmp_path)
        assert scores(engine, (IDS, "a")) == [expected(oracle)]


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_changed_the_base_is_repeated_or_refused(tmp_path, folder, start):
    oracle = trained(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(folder), lora(init_lora_weights=start))
    with load_engine(tmp_path) as engine:
        assert scores(engine, (IDS, None)) == [expected(oracle)]
    path = tmp_path / "adapter_config.json"
    for other in ("pissa_niter_4", "lora_ga"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": other}))
        with pytest.raises(UnsupportedError, match=f"{other}.*cannot be repeated"):
            load_engine(tmp_path)


def test_an_adapter_makes_a_classifier_of_a_language_model(tmp_path, folder, backend):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    oracle = trained(tmp_path, base, lora(task_type="SEQ_CLS"))
    with load_engine(tmp_path, backend) as engine, torch.no_grad():
        (result,) = engine.classify([{"prompt_token_ids": IDS}])
        assert list(result) == pytest.approx(oracle(torch.tensor([IDS])).logits[0].tolist(), abs=1e-3)


def test_its_tokenizer_template_and_defaults_come_before_the_bases(tmp_path):
    saved_kind(tmp_path, "tokens-added", safe_serialization=False)
    adapter, chat = tmp_path / "adapter", [{"role": "user", "content": "<a>"}]
    (adapter / "generation_config.json").write_text('{"top_p": 0.25}')
    shutil.copy(tmp_path / "base" / "config.json", adapter)  # as some trainers do
    (adapter / "chat_template.jinja").write_text("<b>{{ messages[0].content }}")
    with load_engine(adapter) as engine:
        (response,) = engine.infer([chat], {"max_tokens": 1})
        assert (response.prompt_token_ids, response.config.top_p) == (NEW[::-1], 0.25)
        assert (engine.info.backend, engine.info.model) == ("native", str(adapter))
    (adapter / "chat_template.jinja").unlink()
    with load_engine(adapter) as engine:
        assert engine.detokenize(engine.tokenize(chat)).startswith("[Be kind.]")


@pytest.mark.parametrize(("saved", "meant"), [("v2", "v2"), ("unsloth", None)])
def test_the_revision_of_its_base(tmp_path, saved, meant):
    lora(base_model_name_or_path="owner/name", revision=saved).save_pretrained(tmp_path)
    assert AdapterFiles(tmp_path).base() == ("owner/name", meant)


def test_the_fingerprint_covers_the_adapter_and_its_base(tmp_path):
    def fingerprint():
        with load_engine(tmp_path / "adapter") as engine:
            return engine.fingerprint()

    saved_kind(tmp_path, "plain")
    first = fingerprint()
    assert fingerprint() == first
    tiny.save(tmp_path / "base", tiny.nudged(tiny.random_model("gpt2")))
    assert (second := fingerprint()) != first
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}))
    assert fingerprint() != second
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(LoadError, match="base_model_name_or_path"):
        fingerprint()


def test_named_adapters_act_on_top_of_the_models_own_and_outlive_updates(tmp_path, folder, backend):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    own = trained(tmp_path / "own", copy.deepcopy(base), lora()).merge_and_unload()
    on_own, on_base = (tiny.random_adapter(tmp_path / "named", each, target_modules=["v_proj"]) for each in (own, base))
    with load_engine(tmp_path / "own", backend) as engine:
        engine.load_adapter("a", tmp_path / "named")
        first = scores(engine, (IDS, None), (IDS, "a"))
        assert first == [expected(own), expected(on_own)]
        engine.update_weights(folder)
        assert scores(engine, (IDS, None), (IDS, "a")) == [expected(base), expected(on_base)]
        engine.update_weights(tmp_path / "own")
        assert scores(engine, (IDS, None), (IDS, "a")) == first
        engine.unload_adapter("a")
        with pytest.raises(InvalidRequestError, match="unknown adapter"):
            scores(engine, (IDS, "a"))


def test_a_model_in_memory_is_left_as_it_was(tmp_path):
    model = tiny.random_model().train()
    tiny.random_adapter(tmp_path, model)
    state = torch.get_rng_state()
    with load_engine(model, tokenizer=tiny.byte_tokenizer()) as engine:
        engine.load_adapter("a", tmp_path)
    assert all(each.requires_grad and "lora" not in name for name, each in model.named_parameters())
    assert model.training
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("layers", [1, 3])
def test_transformers_refuses_an_adapter_for_another_model(tmp_path, folder, layers):
    tiny.random_adapter(tmp_path, tiny.random_model(num_hidden_layers=layers), target_modules=["q_proj"])
    with load_engine(folder, "transformers") as engine, pytest.raises(InvalidRequestError, match="another model"):
        engine.load_adapter("a", tmp_path)
