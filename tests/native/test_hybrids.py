"""The families with recurrent layers: beside transformers, and the same bits however a text is run."""

import functools
import json

import hybrids
import pytest
import tiny
import torch
import transformers
from checks import assert_greedy_like, bits, ids, is_idle, one
from runners import assert_like, driver
from safetensors.torch import load_file, save_file
from thread_ranks import on_thread_ranks

from framework import UnsupportedError, load_engine
from framework_native.kernels.choice import instruction_sets
from framework_native.scheduling.scheduler import Scheduler

GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": True, "ignore_eos": True}
LOOP, PREFIX = tiny.random_ids(7), tiny.random_ids(70, 1)
FEW = GREEDY | {"logit_bias": dict.fromkeys(LOOP[:2], 30), "max_tokens": 40}  # so that the text repeats
REQUESTS = [ids(PREFIX + LOOP), ids([5]), ids(LOOP * 5), ids(PREFIX + LOOP[::-1]), ids(PREFIX[:33]), ids(PREFIX[:32])]
CONFIGS = [
    GREEDY,
    GREEDY,
    FEW,
    FEW | {"seed": 1, "temperature": 0.7, "n": 3},
    GREEDY | {"prompt_logprobs": 0, "prompt_logprobs_start": 20},
    {"seed": 3, "n": 2, "regex": "(good night [ab]){2}", "logprobs": True},
]
FLOAT32 = {"dtype": "float32", "threads": 1}
model_of = functools.cache(hybrids.random_model)


def results(responses):
    return [(bits(response), response.prompt_logprobs) for response in responses]


@pytest.mark.parametrize("family", hybrids.SETTINGS)
def test_a_family_equals_transformers_and_nothing_about_scheduling_changes_a_bit(tmp_path, family):
    folder = tiny.save(tmp_path, model := model_of(family))
    with load_engine(folder, "native", speculative="off", enable_prefix_caching=False, **FLOAT32) as engine:
        alone = [one(engine, request, **config) for request, config in zip(REQUESTS, CONFIGS, strict=True)]
    with load_engine(folder, "native", kernels="reference", max_num_batched_tokens=50, **FLOAT32) as engine:
        for response in (*alone[:2], *engine.infer(REQUESTS[:2], GREEDY)):
            assert_greedy_like(model, response)

    crowded = {"block_size": 4, "num_blocks": 32, "max_num_batched_tokens": 19, "threads": 3, "speculative": "ngram"}
    with load_engine(folder, "native", kernels=[*instruction_sets()][-1], **FLOAT32 | crowded) as engine:
        for _ in ("cold", "warm"):
            assert results(engine.infer(REQUESTS, CONFIGS)) == results(alone)
        assert engine.stats().preemptions and is_idle(engine)
    with load_engine(folder, "native", speculative="ngram", max_num_batched_tokens=37, **FLOAT32) as engine:
        for _ in ("cold", "warm"):
            assert results(responses := engine.infer(REQUESTS, CONFIGS)) == results(alone)
        assert results([one(engine, REQUESTS[2], **CONFIGS[2])]) == results(alone[2:3])
        assert responses[0].usage.prompt_tokens_details.cached_tokens == 64
        assert engine.stats().accepted_tokens


@pytest.mark.parametrize("family", hybrids.SETTINGS)
def test_ranks_keep_the_bits_through_new_weights_and_an_adapter(tmp_path, monkeypatch, family):
    model = model_of(family)
    linears = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    if family == "nemotron_h":  # PEFT refuses these
        linears = [name for name in linears if not name.endswith("out_proj")]
    second = tiny.nudged(model)
    adapted, tokens = tiny.random_adapter(tmp_path, second, target_modules=linears), tiny.random_ids(20)

    def life(ranks):
        with driver(model, tensor_parallel_size=ranks, threads=ranks) as native:
            digest = native.load_adapter(tmp_path)
            native.update(second.state_dict())
            return native.run(tokens, {"ids": tokens, "adapter": digest})

    alone = life(1)
    for oracle, answer in zip((second, adapted), alone, strict=True):
        assert_like(oracle, answer, tokens)
    for ranks in (2, 3):  # three are more than the key heads
        assert on_thread_ranks(monkeypatch, ranks, functools.partial(life, ranks))[0] == alone


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_as_published_loads_and_takes_either_of_its_models_as_new_weights(tmp_path, family):
    text = model_of(f"{family}_text").config.to_dict()
    text |= {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}
    text |= {"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    text["tie_word_embeddings"] = tied = family == "qwen3_5"
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    whole = hybrids.with_long_memory(tiny.nudged(transformers.AutoModelForImageTextToText.from_config(config).eval()))
    folder = tiny.save(tmp_path, whole, save_original_format=False)  # the published experts are stacked
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(48, 96)}, folder / "model.safetensors", {"format": "pt"})

    with load_engine(folder, "native", **FLOAT32) as engine:
        assert_greedy_like(whole, one(engine, REQUESTS[0], **GREEDY))
        for new in (tiny.nudged(transformers.AutoModelForCausalLM.from_pretrained(folder)), tiny.nudged(whole, 2)):
            engine.update_weights(new)
            assert_greedy_like(new, one(engine, REQUESTS[0], **GREEDY))

    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_config(folder, text_config=text | {"output_gate_type": "sigmoid"})
    with pytest.raises(UnsupportedError, match="output_gate_type"):
        load_engine(folder, "native")


@pytest.mark.parametrize(
    ("family", "settings", "published"),
    [
        (
            "granitemoehybrid",
            {
                "num_local_experts": 0,
                "num_experts_per_tok": 0,
                "position_embedding_type": "rope",
                "mamba_proj_bias": True,
            }
            | {"mamba_conv_bias": False, "tie_word_embeddings": True},
            {"init_method": "mup", "normalization_function": "rmsnorm", "layer_types": ["mamba", "attention", "mamba"]},
        ),
        (
            "nemotron_h",
            {"moe_latent_size": None, "mlp_bias": True},
            {"layers_block_type": None, "hybrid_override_pattern": "M-*EM", "attention_head_dim": 16, "norm_eps": 1e-5}
            | {"rms_norm_eps": 1e-5, "rope_theta": 10000, "partial_rotary_factor": 1.0, "num_nextn_predict_layers": 1},
        ),
    ],
)
def test_mamba_families_as_published_load_and_take_their_own_model(tmp_path, family, settings, published):
    model = hybrids.random_model(family, **settings)
    tiny.edit_config(tiny.save(tmp_path, model), **published)
    with load_engine(tmp_path, "native", **FLOAT32) as engine:
        assert_greedy_like(model, one(engine, REQUESTS[0], **GREEDY))
        engine.update_weights(new := tiny.nudged(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)))
        assert_greedy_like(new, one(engine, REQUESTS[0], **GREEDY))
    tiny.edit_config(tmp_path, time_step_limit=[0.0, 0.5])
    with pytest.raises(UnsupportedError, match="time_step_limit"):
        load_engine(tmp_path, "native")


def test_states_far_larger_than_a_block_of_keys_hit_and_do_not_grow_with_the_text(tmp_path, monkeypatch):
    held, commit = [], Scheduler.commit

    def counted(scheduler, step):
        commit(scheduler, step)
        held.append(scheduler.cache.pool.used_by(0))

    def cached(response):
        return response.usage.prompt_tokens_details.cached_tokens

    monkeypatch.setattr(Scheduler, "commit", counted)
    model = hybrids.random_model("qwen3_5_text", head_dim=16, linear_key_head_dim=128, linear_value_head_dim=128)
    prompt, shots, config = tiny.random_ids(300), tiny.random_ids(200, 1), GREEDY | {"max_tokens": 150}
    with load_engine(tiny.save(tmp_path, model), "native", speculative="off", **FLOAT32) as engine:
        first = one(engine, ids(prompt), **config)
        state_bytes = 2 * 4 * 128 * 128 * 4
        assert max(held) == 1 and engine.stats().kv_bytes < 6 * state_bytes
        again = one(engine, ids(prompt), **config)
        turn = one(engine, ids(prompt + first.choices[0].token_ids + LOOP), **GREEDY)
        without_thinking = one(engine, ids(prompt[:-4] + LOOP * 3), **GREEDY)
        questions = engine.infer([ids(shots + tiny.random_ids(40, seed)) for seed in range(2, 7)], GREEDY)
    assert [*map(cached, (first, again, turn, without_thinking))] == [0, 288, 448, 288]
    assert [*map(cached, questions)] == [0, 0, 192, 192, 192]
    assert bits(again) == bits(first)
    for response in (turn, questions[-1]):
        assert_greedy_like(model, response)
