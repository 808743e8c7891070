"""Activations, steering, prompt embeddings and pooling on the GPU kernels, beside the reference kernels."""

import numpy as np
import pooling_models
import pytest
import tiny
import torch
from checks import ids

from framework import load_engine

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 16, "max_model_len": 64}


def on_both(model, work, **options):
    results = []
    for own in ({"kernels": "triton"}, {"kernels": "reference"}):
        with load_engine(model, "native", tokenizer=tiny.byte_tokenizer(), **SMALL, **own, **options) as engine:
            assert engine.info.device == ("cpu" if results else "cuda:0")
            results.append(work(engine))
    return zip(*results, strict=True)


def test_hooked_rows_among_plain_ones_in_mixed_steps(model, cuda):
    vector, direction = tiny.random_vectors(2)
    plain = {"temperature": 0, "max_tokens": 3, "logprobs": True, "ignore_eos": True}
    steering = [{"vector": vector, "layers": 0}, {"vector": direction, "layers": 1, "mode": "project_out"}]
    reading = plain | {"activations": {"layers": [0, 1]}}
    requests = [ids(tiny.random_ids(20)), ids([7]), {"prompt_embeds": tiny.random_vectors(3)}]
    configs = [reading | {"steering": steering}, plain, reading]
    for found, expected in on_both(model, lambda engine: engine.infer(requests, configs), enforce_eager=True):
        logprobs = [[entry.logprob for entry in each.choices[0].logprobs.content] for each in (found, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
        for layer, rows in (expected.activations or {}).items():
            np.testing.assert_allclose(found.activations[layer], rows, atol=1e-3)


@pytest.mark.parametrize("task", ["embed", "classify"])
def test_pooling(model, cuda, task):
    model, options = (model, {"pooling": "mean"}) if task == "embed" else (pooling_models.classifier(), {})

    def work(engine):  # a step of one token runs as a graph
        return [*getattr(engine, task)([ids(tiny.random_ids(20)), ids([5, 6])]), *getattr(engine, task)([ids([7])])]

    for found, expected in on_both(model, work, **options):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_reward_head_of_two_layers_in_16_bits(tmp_path, cuda):
    model = pooling_models.classifier("qwen2", labels={0: "reward"})
    model.score = torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.ReLU(), torch.nn.Linear(48, 1))
    tiny.edit_config(tiny.save(tmp_path, model.half()), architectures=["Qwen2ForRewardModel"])
    for found, expected in on_both(tmp_path, lambda engine: engine.classify([ids([5, 6])]), enforce_eager=True):
        np.testing.assert_allclose(found, expected, atol=0.02)
