"""Speculation changes no bit, pays where a text repeats, and stops where it does not."""

import dataclasses
from array import array

import pytest
import tiny
import torch
from checks import bits, ids, is_idle, one
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import InvalidRequestError, UnsupportedError, load_engine
from framework_native import engine as native_engine
from framework_native.speculation.ngram import _find

LOOP = tiny.random_ids(7)
REQUESTS = [ids(prompt) for prompt in (LOOP * 4, LOOP * 4 + [9], tiny.random_ids(16, 1), [5], tiny.random_ids(33, 2))]
FEW = dict.fromkeys(LOOP[:2], 9)  # a random model repeats itself only among few tokens
CONFIGS = [
    {"temperature": 0, "max_tokens": 60, "top_logprobs": 2, "ignore_eos": True},
    {
        "seed": 1,
        "max_tokens": 50,
        "n": 2,
        "temperature": 0.5,
        "logit_bias": FEW,
        "logprobs": True,
        "logprobs_mode": "processed",
    },
    {"temperature": 0, "max_tokens": 41, "frequency_penalty": 0.02, "logit_bias": FEW, "return_hidden_states": True},
    {
        "temperature": 0,
        "max_tokens": 70,
        "logit_bias": FEW,
        "min_tokens": 30,
        "stop_token_ids": LOOP[:1],
        "prompt_logprobs": 0,
    },
    {"seed": 2, "regex": "(good night [ab]){4}", "logprobs": True},
]


@pytest.fixture(scope="module")
def plain(folder):
    with load_engine(folder, "native", speculative="off") as engine:
        responses = engine.infer(REQUESTS, CONFIGS)
        assert engine.stats().guessed_tokens == 0
    return list(map(bits, responses))


@pytest.fixture(scope="module")
def drafts(tmp_path_factory, model):
    """The model's first layer alone, with a padded vocabulary; and one that has nothing to do with it."""
    near = tiny.random_model(num_hidden_layers=1, vocab_size=320, intermediate_size=8)
    with torch.no_grad():
        for name, tensor in near.state_dict().items():
            whole = model.state_dict()[name]
            common = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, whole.shape, strict=True))
            tensor[common] = whole[common]
    far = tiny.random_model("gpt2", n_embd=8, n_layer=1)
    return {name: tiny.save(tmp_path_factory.mktemp(name), each) for name, each in {"near": near, "far": far}.items()}


@settings(max_examples=30)
@given(
    proposer=st.sampled_from(["auto", "near"]),
    chosen=st.lists(st.sampled_from(range(len(REQUESTS))), min_size=1, max_size=4),
    block_size=st.sampled_from([1, 4, 16]),
    pool_tokens=st.sampled_from([128, 200, 4096]),
    max_num_batched_tokens=st.sampled_from([2, 7, 512]),
)
def test_no_bit_changes(folder, drafts, plain, proposer, chosen, pool_tokens, **options):
    options |= {"speculative": drafts.get(proposer, proposer), "num_blocks": pool_tokens // options["block_size"]}
    with load_engine(folder, "native", threads=1, **options) as engine:
        for _ in ("cold", "warm"):
            responses = engine.infer([REQUESTS[index] for index in chosen], [CONFIGS[index] for index in chosen])
            assert list(map(bits, responses)) == [plain[index] for index in chosen]
        assert is_idle(engine)


def test_accepted_tokens_save_steps_and_the_cache_holds_no_rejected_one(folder, drafts):
    config = {"seed": 3, "temperature": 0.3, "logit_bias": FEW, "max_tokens": 120, "ignore_eos": True, "logprobs": True}
    results = []
    for speculative in ("off", "ngram", drafts["near"]):
        with load_engine(folder, "native", speculative=speculative, block_size=4) as engine:
            response = one(engine, REQUESTS[0], **config)
            stats = engine.stats()
            assert stats.steps + stats.accepted_tokens in (119, 120)  # the last step may not be counted yet
            assert speculative == "off" or 10 < stats.accepted_tokens < stats.guessed_tokens
            longer = one(engine, ids(response.prompt_token_ids + response.choices[0].token_ids), **config)
            engine.sleep()
            engine.wake()
            assert bits(one(engine, REQUESTS[0], **config)) == bits(response)
        results.append((bits(response), bits(longer), longer.usage.prompt_tokens_details.cached_tokens))
    assert results[0] == results[1] == results[2]


def test_it_backs_off_where_draft_tokens_are_rejected(folder, drafts):
    config = {"seed": 0, "temperature": 0.01, "max_tokens": 400, "ignore_eos": True, "frequency_penalty": 0.01}
    noise = config | {"temperature": 50, "logit_bias": dict.fromkeys(range(20, 32), 1000)}
    for speculative, settings_ in (("ngram", noise), (drafts["far"], config)):
        with load_engine(folder, "native", speculative=speculative) as engine:
            one(engine, REQUESTS[3], **settings_)
            assert 0 < engine.stats().guessed_tokens - engine.stats().accepted_tokens < 120


@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=40))
def test_a_match_is_whole_tokens(tokens):
    source, length = _find(array("i", tokens))
    has_match = any(tokens[start : start + 2] == tokens[-2:] for start in range(len(tokens) - 2))
    assert (length >= 2) == has_match
    assert not length or (source < len(tokens) and tokens[source - length : source] == tokens[-length:])


def test_a_draft_model_may_lack_some_of_the_tokens(folder, tmp_path):
    draft = tiny.save(tmp_path, tiny.random_model(vocab_size=tiny.VOCAB - 5, hidden_size=8, num_hidden_layers=1))
    lacking = {"logit_bias": {tiny.VOCAB - 1: 8, 5: 9}, "stop_token_ids": [tiny.VOCAB - 2], "min_tokens": 60}
    config = {"seed": 0, "max_tokens": 60, "repetition_penalty": 1.01, **lacking}
    with load_engine(folder, "native", speculative=draft) as engine, load_engine(folder, "native") as other:
        response = one(engine, REQUESTS[3], **config)
        assert bits(response) == bits(one(other, REQUESTS[3], **config))
        assert tiny.VOCAB - 1 in response.choices[0].token_ids and engine.stats().accepted_tokens


def test_a_draft_reads_a_shared_prompt_once_and_its_cache_is_never_stale(folder, monkeypatch):
    """The draft is the model itself, so any rejected token would come from its cache."""
    choose, rows = native_engine.choose_proposer, []

    def choose_cheap(*arguments):
        draft = dataclasses.replace(choose(*arguments), relative_cost=0)
        start = draft.runner.start
        draft.runner.start = lambda plan, draws: rows.extend(plan.chunks) or start(plan, draws)
        return draft

    monkeypatch.setattr(native_engine, "choose_proposer", choose_cheap)
    config = {"seed": 0, "max_tokens": 50, "ignore_eos": True}
    with load_engine(folder, "native", speculative=folder, block_size=4) as engine:
        one(engine, REQUESTS[4], n=3, **config)
        assert sum(chunk.first_position == 0 for chunk in rows) == 1
        engine.sleep()
        engine.wake()
        one(engine, REQUESTS[4], **config)
        assert engine.stats().guessed_tokens == engine.stats().accepted_tokens > 0
    with load_engine(folder, "native", speculative=folder, block_size=4, num_blocks=30) as engine:
        engine.infer(REQUESTS, config | {"n": 2})
        stats = engine.stats()
        assert stats.preemptions and stats.guessed_tokens == stats.accepted_tokens > 0


def test_a_draft_model_that_cannot_work_is_refused(folder, drafts, tmp_path):
    with pytest.raises(InvalidRequestError, match="another tokenizer"):
        load_engine(folder, "native", speculative=tiny.save(tmp_path, tokenizer=tiny.metaspace_tokenizer()))
    with pytest.raises(UnsupportedError, match="tensor_parallel_size"):
        load_engine(folder, "native", speculative=drafts["near"], tensor_parallel_size=2)
