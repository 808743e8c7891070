"""Scheduling a step before the last one's tokens are read, as on a GPU, changes no bit."""

import pytest
import tiny
from ahead import running_ahead
from checks import bits, ids, is_idle, one
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import load_engine

PREFIX = tiny.random_ids(40)
REQUESTS = [ids(PREFIX[:shared] + tiny.random_ids(own, own)) for shared in (0, 16, 40) for own in (1, 7, 16)]
CONFIGS = [
    {"seed": index, "n": 1 + index % 3, "max_tokens": 1 + 3 * index, "logprobs": True, "frequency_penalty": index % 2}
    | {"stop_token_ids": list(range(10, 30))}
    for index in range(len(REQUESTS))
]
for index, steered in [
    (1, {"regex": "(good night|[a-f] river){3}"}),
    (4, {"regex": "[a-f] blue [0-9]{2} green", "logprobs": False}),
    (5, {"prompt_logprobs": 1}),
    (8, {"logits_processors": [lambda output, logits: logits.roll(sum(output))]}),
]:
    CONFIGS[index] |= steered


def load_ahead(folder, **options):
    with running_ahead():
        return load_engine(folder, "native", threads=1, **{"speculative": "off"} | options)


@pytest.fixture(scope="module")
def alone(folder):
    with load_engine(folder, "native") as engine:
        responses = engine.infer(REQUESTS, CONFIGS)
    assert {choice.finish_reason for response in responses for choice in response.choices} == {"stop", "length"}
    return responses


@settings(max_examples=30)
@given(
    order=st.permutations(range(len(REQUESTS))),
    block_size=st.sampled_from([1, 4, 16]),
    pool_tokens=st.sampled_from([96, 160, 4096]),
    max_num_batched_tokens=st.sampled_from([1, 5, 512]),
    max_num_seqs=st.sampled_from([2, 256]),
    speculative=st.sampled_from(["off", "ngram"]),
)
def test_stops_forks_preemption_and_cancels(folder, alone, order, pool_tokens, **options):
    with load_ahead(folder, num_blocks=pool_tokens // options["block_size"], **options) as engine:
        for _ in ("cold", "warm"):
            cancelled = engine.submit(REQUESTS[order[0]], {"n": 2, "ignore_eos": True})
            handles = [engine.submit(REQUESTS[index], CONFIGS[index]) for index in order]
            next(iter(cancelled))
            cancelled.cancel()
            (score,) = engine.score([(alone[6].prompt_token_ids, alone[6].choices[0].token_ids)])
            assert score.tokens == alone[6].choices[0].logprobs.content
            assert [bits(handle.result(60)) for handle in handles] == [bits(alone[index]) for index in order]
            assert handles[order.index(5)].result().prompt_logprobs == alone[5].prompt_logprobs
        assert is_idle(engine)


def test_the_prefix_cache_names_blocks_by_the_tokens_that_were_drawn(folder):
    config = {"temperature": 0, "max_tokens": 23, "ignore_eos": True, "logprobs": True}
    results = []
    for load in (load_ahead, lambda folder: load_engine(folder, "native")):
        with load(folder) as engine:
            answer = one(engine, ids([5] * 10), **config).choices[0].token_ids
            response = one(engine, ids([5] * 10 + answer), **config)
        results.append((response.usage.prompt_tokens_details.cached_tokens, bits(response)))
    assert results[0] == results[1] and results[0][0] == 32
