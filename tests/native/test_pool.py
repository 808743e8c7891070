"""The KV pool and the choice of kernels, as a caller sees them."""

import sys

import psutil
import pytest
import tiny
import torch
from checks import bits, ids, one

from framework import InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework_native import loading
from framework_native.kernels import choice
from framework_native.options import NativeOptions

CONFIG = {"temperature": 0, "max_tokens": 4, "logprobs": True, "ignore_eos": True}


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(("length", "hit"), [(15, 0), (16, 0), (17, 16), (32, 16), (33, 32)])
def test_a_repeated_prompt_hits_the_cache_until_it_is_flushed(folder, length, hit):
    request = ids(tiny.random_ids(length))
    with load_engine(folder, "native") as engine:
        responses = [one(engine, request, **CONFIG), one(engine, request, **CONFIG)]
        engine.flush_cache()
        assert engine.stats().cached_blocks == 0
        responses += engine.infer([request] * 2, CONFIG)
    assert list(map(cached, responses)) == [0, hit, 0, hit]
    assert all(bits(response) == bits(responses[0]) for response in responses)


def test_a_conversation_reuses_its_own_answers(folder):
    with load_engine(folder, "native") as engine:
        first = one(engine, ids([5] * 10), **CONFIG | {"max_tokens": 40})
        assert cached(one(engine, ids([5] * 10 + first.choices[0].token_ids), **CONFIG)) == 48


def test_requests_at_the_limits_of_a_tiny_pool(folder):
    with load_engine(folder, "native", num_blocks=4) as engine:
        with pytest.raises(InvalidRequestError, match=r"80 tokens.*64 \(set by num_blocks\)"):
            one(engine, ids([5] * 80))
        long, short = engine.infer([ids([5] * 60), ids([6])], CONFIG | {"max_tokens": 30, "n": 3})
    assert {(len(c.token_ids), c.finish_reason, c.stop_reason) for c in long.choices} == {(4, "length", "num_blocks")}
    assert short.usage.completion_tokens == 90


def test_the_default_pool_is_committed_only_as_it_is_used(folder):
    with load_engine(folder, "native", num_blocks=16) as engine:  # so that imports are not counted
        one(engine, "Hi", **CONFIG)
    before = psutil.Process().memory_info().rss
    with load_engine(folder, "native", enable_prefix_caching=False) as engine:
        for seed in range(20):
            one(engine, ids(tiny.random_ids(100, seed)), **CONFIG)
        stats = engine.stats()
        assert psutil.Process().memory_info().rss - before < 100e6
    block_bytes = 2 * 16 * 2 * 2 * 12 * 4
    assert stats.kv_bytes == 7 * block_bytes
    assert 200e6 < stats.total_blocks * block_bytes <= 4 << 30


def test_the_default_pool_stays_within_half_the_memory(folder, monkeypatch, caplog):
    with load_engine(folder, "native") as engine:
        weight_bytes = engine.stats().weight_bytes
    monkeypatch.setattr(loading, "available_memory", lambda: weight_bytes + 20 * 6144)
    with load_engine(folder, "native") as engine:
        assert (engine.stats().total_blocks, engine.info.max_model_len) == (10, 160)
    assert "limits the context to 160" in caplog.text
    with pytest.raises(LoadError, match=r"not enough memory .* lower num_blocks"):
        load_engine(folder, "native", num_blocks=2**31 - 1)


@pytest.mark.parametrize(
    ("has_dot", "weights", "expected"),
    [
        (True, {torch.bfloat16}, torch.bfloat16),
        (False, {torch.bfloat16}, torch.float32),
        (True, {torch.float16}, torch.float32),
        (True, {torch.bfloat16, torch.float32}, torch.float32),
    ],
)
def test_auto_takes_bf16_only_where_it_is_fast_and_keeps_the_weights(monkeypatch, has_dot, weights, expected):
    name = next(iter(choice.instruction_sets()))
    monkeypatch.setattr(choice, "instruction_sets", lambda: {name: has_dot})
    assert choice.choose_kernels(NativeOptions(), weights).dtype == expected


def test_devices_and_promises_that_it_cannot_keep_are_refused(folder):
    for options, reason in [
        ({"device": "cuda"}, "cannot use device=cuda: torch"),
        ({"kernels": "xformers"}, "cannot use kernels=xformers: torch"),
        ({"device": "mps"}, "the transformers backend can use device=mps"),
        ({"kernels": "reference", "batch_invariant": True}, "vary with the batch"),
    ]:
        with pytest.raises(UnsupportedError, match=reason):
            load_engine(folder, "native", **options)


def test_without_the_extension_it_says_so_once_and_runs(folder, monkeypatch, caplog, request):
    monkeypatch.setitem(sys.modules, "framework_native.kernels._cpu", None)
    choice.instruction_sets.cache_clear()
    request.addfinalizer(choice.instruction_sets.cache_clear)
    for _ in range(2):
        with load_engine(folder, "native") as engine:
            assert (engine.info.kernels, engine.info.batch_invariant) == ("reference", False)
            assert one(engine, "Hi", **CONFIG).usage.completion_tokens == 4
    assert caplog.text.count("were not built") == 1
    with pytest.raises(UnsupportedError, match="avx2 cannot run here"):
        load_engine(folder, "native", kernels="avx2")
