"""The families that vary attention or routing: beside transformers, and the same bits however they are run."""

from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from attention_families import SETTINGS, dense_projections, family_model
from checks import assert_greedy_like, bits, ids, one
from runners import driver
from safetensors.torch import load_file, save_file
from thread_ranks import on_thread_ranks

from framework import InferRequest, InvalidRequestError, UnsupportedError, load_engine
from framework_native.kernels.choice import instruction_sets
from framework_native.scheduling.plan import Embedded

PREFIX = tiny.random_ids(140)  # longer than a window, and than a span of attention
PROMPTS = [ids(each) for each in ([5], PREFIX[:9] * 3, [*PREFIX, 7], PREFIX + tiny.random_ids(13, 1))]
GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": True, "ignore_eos": True}
# Together they outgrow the crowded pool. With two tokens to choose from, n-grams are proposed, and some rejected.
REPEATING = [ids([10 + each, *[5, 5, 6] * 4]) for each in range(12)]
TWO_TOKENS = {"seed": 0, "max_tokens": 30, "logprobs": True, "logit_bias": {5: 100, 6: 100}}
ALONE = {"threads": 1, "max_num_seqs": 1, "enable_prefix_caching": False, "speculative": "off"}
CROWDED = {"threads": 2, "block_size": 7, "num_blocks": 25, "max_num_batched_tokens": 37, "speculative": "ngram"}


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)


def answers(engine, requests=PROMPTS):
    return engine.infer(requests, GREEDY, use_tqdm=False)


def assert_like(model, responses):
    for response in responses:
        assert_greedy_like(model, response)


@pytest.fixture(scope="module", params=SETTINGS)
def case(request, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("model"), family_model(request.param))
    model, adapter = loaded(folder), tmp_path_factory.mktemp("adapter")
    second = tiny.nudged(model)
    adapted = tiny.random_adapter(adapter, second, target_modules=dense_projections(second))
    with load_engine(folder, "native", **ALONE) as engine:
        alone = answers(engine)
        repeated = engine.infer(REPEATING, TWO_TOKENS, use_tqdm=False)
    return SimpleNamespace(
        folder=folder, model=model, alone=alone, repeated=repeated, second=second, adapter=adapter, adapted=adapted
    )


def test_equals_transformers(case):
    assert_like(case.model, case.alone)
    with load_engine(case.folder, "native", kernels="reference", max_num_batched_tokens=100) as engine:
        assert_like(case.model, answers(engine, PROMPTS[::3]))


def test_a_crowded_engine_has_the_same_bits_and_takes_new_weights_and_an_adapter(case):
    with load_engine(case.folder, "native", kernels=[*instruction_sets()][-1], **CROWDED) as engine:
        for _ in ("cold", "warm"):
            assert list(map(bits, answers(engine))) == list(map(bits, case.alone))
        assert list(map(bits, engine.infer(REPEATING, TWO_TOKENS, use_tqdm=False))) == list(map(bits, case.repeated))
        stats = engine.stats()
        assert stats.preemptions and 0 < stats.accepted_tokens < stats.guessed_tokens
        engine.update_weights(case.second)
        engine.load_adapter("own", case.adapter)
        plain, adapted = answers(engine, [PROMPTS[1], InferRequest(prompt_token_ids=PREFIX[:30], adapter="own")])
        assert bits(one(engine, PROMPTS[1], **GREEDY)) == bits(plain)
    assert_greedy_like(case.second, plain)
    assert_greedy_like(case.adapted, adapted)


def test_three_ranks_have_the_bits_of_one(case, monkeypatch):
    def life(ranks):
        with driver(case.folder, tensor_parallel_size=ranks, threads=1, dtype="bfloat16") as native:
            native.update(case.second.state_dict())
            return native.run(PREFIX[:40], {"ids": PREFIX[:5], "adapter": native.load_adapter(case.adapter)})

    assert on_thread_ranks(monkeypatch, 3, lambda: life(3)) == [life(1)] * 3


def add_tensors(folder, *names):
    path = folder / "model.safetensors"
    save_file(
        {key: each.clone() for key, each in load_file(path).items()} | {name: torch.ones(3) for name in names}, path
    )


DEEPSEEK = {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "seq_aux": True}
OLD_ROPE = {"rope_parameters": None, "rope_theta": 900.0}


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 4096, "swiglu_limit": 7.0}, []),
        ("olmo3", OLD_ROPE | {"rope_scaling": SETTINGS["olmo3"]["rope_scaling"] | {"attention_factor": 1.2}}, []),
        ("smollm3", OLD_ROPE | {"max_window_layers": 28, "pretraining_tp": 2}, []),
        (
            "gpt_neox",
            {"rope_parameters": None, "rotary_pct": 0.5, "rotary_emb_base": 900},
            [f"gpt_neox.layers.0.attention.{end}" for end in ("bias", "masked_bias", "rotary_emb.inv_freq")],
        ),
        ("glm4_moe", {"num_nextn_predict_layers": 1}, ["model.layers.2.eh_proj.weight"]),
        ("deepseek_v3", DEEPSEEK | {"num_nextn_predict_layers": 1}, ["model.layers.2.shared_head.head.weight"]),
    ],
)
def test_what_published_checkpoints_carry(tmp_path, name, settings, tensors):
    tiny.edit_config(tiny.save(tmp_path, family_model(name)), **settings)
    model = loaded(tmp_path)
    add_tensors(tmp_path, *tensors)
    with load_engine(tmp_path, "native") as engine:
        assert_like(model, answers(engine, PROMPTS[1:2]))
    add_tensors(tmp_path, "model.layers.3.eh_proj.weight")
    with pytest.raises(UnsupportedError, match=r"layers\.3\.eh_proj"):
        load_engine(tmp_path, "native")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt_oss", {"quantization_config": {"quant_method": "hqq"}}),
        ("gpt_oss", {"swiglu_limit": 5.0}),
        ("olmoe", {"clip_qkv": 8.0}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"n_group": 5}),
        ("gemma4_text with experts", {"use_bidirectional_attention": "all"}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, name, settings):
    tiny.edit_config(tiny.save(tmp_path, family_model(name)), **settings)
    with pytest.raises(UnsupportedError, match=f"{next(iter(settings))}|is_causal"):
        load_engine(tmp_path, "native")


def test_gemma_4_with_its_towers_and_the_weights_of_its_shared_layers(tmp_path):
    text = family_model("gemma4_text with shared KV").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    config = transformers.AutoConfig.for_model("gemma4", text_config=text, vision_config=vision)
    model = tiny.nudged(transformers.AutoModelForImageTextToText.from_config(config).eval())
    unused = ["model.language_model.layers.3.self_attn.k_proj.weight", "model.audio_tower.output_proj.weight"]
    add_tensors(tiny.save(tmp_path, model), *unused)
    with driver(tmp_path) as native:
        native.update(second := tiny.nudged(model))
        # A given vector takes the padding token's per-layer embedding.
        with torch.no_grad():
            vector = second.get_input_embeddings()(torch.tensor([tiny.EOS])).numpy()
            logits = second(torch.tensor([[5, tiny.EOS, 7, 8]])).logits[0, -1]
        [(_, token)] = native.run({"ids": [5, 10**6, 7, 8], "embedded": [Embedded(1, vector)]})
    assert token.logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-3)


def test_ministral_3_with_a_vision_tower_runs_as_text(tmp_path):
    model = tiny.random_image_text_model("mistral3", "ministral3", SETTINGS["ministral3"])
    with load_engine(tiny.save(tmp_path, model), "native") as engine:
        assert_like(model, answers(engine, PROMPTS[1:2]))


def test_deepseek_caches_one_latent_and_takes_its_float32_router_back(tmp_path):
    folder = tiny.save(tmp_path, family_model("deepseek_v3").bfloat16())
    with driver(folder, dtype="float32") as native:
        assert native.loaded.cache.groups[0].block_bytes == 2 * 16 * (22 + 6) * 4  # layers, tokens, width, bytes
    with driver(folder) as native:
        before, model = native.run(PREFIX[:9]), loaded(folder)
        native.update(model)
        assert native.run(PREFIX[:9]) == before
        if native.loaded.dtype == torch.bfloat16:
            with pytest.raises(InvalidRequestError, match="would round"):
                native.update({"model.layers.1.mlp.gate.weight": torch.full((12, 48), 0.1)})


def test_scoring_and_constraints_where_layers_run_only_for_the_rows_that_want_logits(tmp_path):
    model, text = family_model("gemma4_text with shared KV"), PREFIX[:50]
    with torch.no_grad():
        expected = model(torch.tensor([text])).logits[0, :-1].log_softmax(-1)[range(49), text[1:]]
    with load_engine(tiny.save(tmp_path, model), "native", max_num_batched_tokens=21) as engine:
        scored = one(engine, ids(text), max_tokens=0, prompt_logprobs=0)
        assert one(engine, ids(text), regex="(yes|no)!").text in ("yes!", "no!")
    found = torch.tensor([each.logprob for each in scored.prompt_logprobs[1:]])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
