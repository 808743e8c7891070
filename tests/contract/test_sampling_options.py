"""Each option acts, in one way, and a seed decides the rest."""

import json

import pytest
import tiny
import torch
from checks import assert_greedy_like, ids, one, oracle_logits, token_ids

from framework import load_engine

PROMPTS = [ids(tiny.random_ids(length, length)) for length in (1, 2, 15, 16, 17, 40, 90, 130)]


def test_greedy_equals_transformers_in_a_mixed_batch(engine, model):
    for response in engine.infer(PROMPTS, {"temperature": 0, "max_tokens": 20, "logprobs": True}):
        assert_greedy_like(model, response)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.3},
        {"top_k": 2},
        {"top_p": 0.2},
        {"min_p": 0.6},
        {"repetition_penalty": 2},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"logit_bias": {9: 6}},
        {"seed": 2},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_acts_the_same_everywhere_and_spares_its_neighbour(engine, folder, option):
    base = {"seed": 1, "max_tokens": 80, "ignore_eos": True}
    plain, changed = engine.infer([PROMPTS[2]] * 2, [base, base | option])
    assert token_ids(changed) != token_ids(plain) == token_ids(one(engine, PROMPTS[2], **base))
    with load_engine(folder, "native", kernels="reference") as reference:
        assert token_ids(one(reference, PROMPTS[2], **base | option)) == token_ids(changed)


def test_repetition_counts_the_prompt_and_frequency_does_not(engine, model):
    prompt = tiny.random_ids(200)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, repetition_penalty=1.8)
    penalised = one(engine, ids(prompt), temperature=0, max_tokens=12, repetition_penalty=1.8)
    assert token_ids(penalised) == [expected[0, 200:].tolist()]
    biased = {"temperature": 0, "max_tokens": 1, "logit_bias": {9: 30}}
    assert token_ids(one(engine, ids([9] * 40), frequency_penalty=2, **biased)) == [[9]]


def test_choices_repeats_and_unset_seeds_all_give_new_samples(engine):
    config = {"max_tokens": 12, "ignore_eos": True}
    repeats = engine.infer(["Hi"] * 4, config | {"seed": 5})
    unseeded = engine.infer(["Hi"] * 2, config)
    choices = token_ids(one(engine, "Hi", n=4, seed=5, **config))
    samples = [*choices, *(token_ids(response)[0] for response in repeats[1:] + unseeded)]
    assert len(set(map(tuple, samples))) == 9
    assert token_ids(repeats[0]) == choices[:1]
    for response in repeats + unseeded:
        assert token_ids(engine.infer(["Hi"], response.config)[0]) == token_ids(response)


def test_a_config_for_each_request_keeps_its_seed(engine):
    first, second = engine.infer(["Hi"] * 2, [{"seed": 5, "max_tokens": 12}] * 2)
    assert token_ids(first) == token_ids(second)


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
def test_logprob_modes(engine, model, mode):
    response = one(engine, "Hi", temperature=0.5, top_k=3, max_tokens=1, top_logprobs=5, logprobs_mode=mode, seed=0)
    logits = oracle_logits(model, response)[0] / (1 if mode == "raw" else 0.5)
    top = logits.topk(3 if mode == "processed" else 5)
    expected = top.values - (top.values if mode == "processed" else logits).logsumexp(0)
    entry = response.choices[0].logprobs["content"][0]
    assert [candidate["token_id"] for candidate in entry.top_logprobs] == top.indices.tolist()
    assert [candidate.logprob for candidate in entry.top_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)
    assert entry.logprob == {each.token_id: each.logprob for each in entry.top_logprobs}[entry.token_id]
    assert response.config.logprobs_mode == mode


@pytest.mark.parametrize("config", [{"top_k": 1}, {"temperature": 1e-45, "logit_bias": {9: 1e9}}, {"temperature": 1e6}])
@pytest.mark.parametrize("mode", ["tempered", "processed"])
def test_json_is_finite_at_the_extremes(engine, config, mode):
    response = one(engine, "Hi", max_tokens=2, top_logprobs=256, logprobs_mode=mode, **config)
    assert json.dumps(response.model_dump(), allow_nan=False)
    candidates = response.choices[0].logprobs.content[0].top_logprobs
    assert len({bytes(candidate.bytes) for candidate in candidates}) == len(candidates) > 0


def test_padded_rows_of_the_head_are_never_sampled(tmp_path, backend):
    with load_engine(tiny.save(tmp_path, tiny.random_model(vocab_size=4 * tiny.VOCAB)), backend) as engine:
        for temperature in (0, 3):
            response = one(engine, "Hi", temperature=temperature, n=4, max_tokens=30, ignore_eos=True)
            assert max(map(max, token_ids(response))) < tiny.VOCAB
