"""Sliding windows and states on real models: less memory, prefix hits, and the bits of a request that runs alone."""

import contextlib

import pytest
import tiny
from ahead import running_ahead
from checks import assert_greedy_like, bits, ids, is_idle, one
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import load_engine
from framework_native.scheduling.scheduler import Scheduler
from framework_native.speculation.draft import DraftModelProposer

WINDOW = 24
MODELS = {
    "gemma3_text": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8},
}
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}
LOOP, PREFIX = tiny.random_ids(7), tiny.random_ids(50, 1)
FEW = {"logit_bias": dict.fromkeys(LOOP[:2], 9), "ignore_eos": True, "logprobs": True}  # so that the text repeats
CASES = [
    (LOOP * 5, FEW | {"temperature": 0, "max_tokens": 50}),
    (PREFIX + LOOP, FEW | {"seed": 1, "temperature": 0.5, "n": 3, "max_tokens": 30}),
    (PREFIX + LOOP * 2, {"seed": 2, "n": 2, "max_tokens": 20, "logprobs": True, "stop_token_ids": [*range(10, 30)]}),
    (PREFIX[:33], GREEDY | {"max_tokens": 9, "prompt_logprobs": 0, "prompt_logprobs_start": 20}),
    (PREFIX[:32], {"seed": 3, "n": 2, "regex": "(good night [ab]){2}", "logprobs": True}),
    ([5], GREEDY | {"max_tokens": 40}),
]


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def models():
    return {family: tiny.random_model(family, **options) for family, options in MODELS.items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, models):
    return {family: tiny.save(tmp_path_factory.mktemp(family), model) for family, model in models.items()}


@pytest.fixture(scope="module")
def alone(folders):
    def answers(folder):
        with load_engine(folder, "native", speculative="off", enable_prefix_caching=False) as engine:
            return [one(engine, ids(prompt), **config) for prompt, config in CASES]

    return {family: answers(folder) for family, folder in folders.items()}


def eager_engine(folder, **options):
    """Its draft model, if it has one, proposes whatever that costs."""
    engine = load_engine(folder, "native", threads=1, **options)
    if options["speculative"] not in ("off", "ngram"):
        object.__setattr__(engine._stepper.speculator.proposer, "relative_cost", 0)
    return engine


@pytest.mark.parametrize("family", MODELS)
@settings(max_examples=14)
@given(
    chosen=st.lists(st.sampled_from(range(len(CASES))), min_size=2, max_size=6),
    speculative=st.sampled_from(["off", "ngram", *MODELS]),
    pace=st.sampled_from([contextlib.nullcontext, running_ahead]),
    block_size=st.sampled_from([1, 4, 16]),
    pool_tokens=st.sampled_from([96, 160, 4096]),
    max_num_batched_tokens=st.sampled_from([1, 7, 512]),
)
def test_no_bit_changes(folders, alone, family, chosen, speculative, pace, pool_tokens, **options):
    options |= {
        "speculative": folders.get(speculative, speculative),
        "num_blocks": pool_tokens // options["block_size"],
    }
    with pace(), eager_engine(folders[family], **options) as engine:
        for _ in ("cold", "warm"):
            responses = engine.infer([ids(CASES[index][0]) for index in chosen], [CASES[index][1] for index in chosen])
            for response, index in zip(responses, chosen, strict=True):
                assert bits(response) == bits(alone[family][index])
                assert response.prompt_logprobs == alone[family][index].prompt_logprobs
        assert is_idle(engine)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("spoiled", [False, True])
def test_rejected_draft_tokens_and_preemption_leave_no_trace(folders, alone, family, spoiled, monkeypatch):
    folder, expected, propose = folders[family], alone[family], DraftModelProposer.propose

    def third_is_wrong(*arguments):
        return [[token ^ (index == 2) for index, token in enumerate(tokens)] for tokens in propose(*arguments)]

    if spoiled:
        monkeypatch.setattr(DraftModelProposer, "propose", third_is_wrong)
    with eager_engine(folder, speculative=folder, block_size=4, num_blocks=24) as engine:
        responses = engine.infer([ids(prompt) for prompt, _ in CASES], [config for _, config in CASES])
        stats = engine.stats()
        history = ids(CASES[0][0] + expected[0].choices[0].token_ids)
        one(engine, ids(CASES[0][0]), **CASES[0][1])
        warm = one(engine, history, **GREEDY, max_tokens=4)
        engine.flush_cache()
        assert bits(one(engine, history, **GREEDY, max_tokens=4)) == bits(warm) and cached(warm) == 84
    assert [*map(bits, responses)] == [*map(bits, expected)]
    assert stats.preemptions and stats.accepted_tokens
    # A model that drafts for itself is wrong only if its own cache is.
    assert (stats.accepted_tokens == stats.guessed_tokens) != spoiled


def test_at_ten_times_its_window_a_windowed_layer_holds_one_window_of_blocks(folders, models, monkeypatch):
    held, commit = [], Scheduler.commit

    def counted(scheduler, step):
        commit(scheduler, step)
        held.append([*map(scheduler.cache.pool.used_by, (0, 1))])

    monkeypatch.setattr(Scheduler, "commit", counted)
    prompt = tiny.random_ids(5 * WINDOW)
    with load_engine(folders["gemma3_text"], "native", block_size=4, max_num_batched_tokens=32) as engine:
        response = one(engine, ids(prompt), **GREEDY, max_tokens=5 * WINDOW + 1)
        assert [*map(max, zip(*held, strict=True))] == [WINDOW // 4 + 1, 10 * WINDOW // 4]
        again = one(engine, ids(prompt), **GREEDY, max_tokens=5 * WINDOW + 1)
        whole = one(engine, ids(prompt + response.choices[0].token_ids), max_tokens=1)
    assert_greedy_like(models["gemma3_text"], response)
    assert (bits(again), cached(again), cached(whole)) == (bits(response), 5 * WINDOW - 4, 10 * WINDOW)


def test_a_state_hits_for_a_repeated_prompt_a_next_turn_and_a_few_shot_prefix(folders, models):
    prompt, shots, config = tiny.random_ids(300), tiny.random_ids(100, 1), GREEDY | {"max_tokens": 40}
    with load_engine(folders["lfm2"], "native") as engine:
        first, again = (one(engine, ids(prompt), **config) for _ in range(2))
        turn = one(engine, ids(prompt + first.choices[0].token_ids + LOOP), **config)
        questions = engine.infer([ids(shots + tiny.random_ids(40, seed)) for seed in range(2, 7)], config)
    assert [*map(cached, (first, again, turn, *questions))] == [0, 288, 336, 0, 0, 96, 96, 96]
    for response in (again, turn, questions[-1]):
        assert_greedy_like(models["lfm2"], response)
