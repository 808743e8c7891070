"""Adapters as users meet them: by name, in one batch, loaded and replaced while requests run."""

import shutil

import pytest
import tiny
from checks import assert_greedy_like, bits, is_idle, one, token_ids, wait_until

from framework import InferRequest, InvalidRequestError, load_engine

PROMPT = tiny.random_ids(48)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": True}


def under(adapter):
    return InferRequest(prompt_token_ids=PROMPT, adapter=adapter)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, model):
    folders = {name: tmp_path_factory.mktemp(name) for name in "ab"}
    return {name: (each, tiny.random_adapter(each, model, seed)) for seed, (name, each) in enumerate(folders.items())}


@pytest.fixture(scope="module")
def cold(folder, adapters):
    with load_engine(folder, "native", enable_prefix_caching=False) as engine:
        for name, (path, _) in adapters.items():
            engine.load_adapter(name, path)
        return {name: one(engine, under(name), **GREEDY) for name in ("a", "b", None)}


@pytest.fixture
def native(folder, adapters):
    with load_engine(folder, "native") as engine:
        engine.load_adapter("a", adapters["a"][0])
        yield engine


def test_a_mixed_batch_on_one_prompt_equals_each_cold_run_and_peft(native, adapters, cold):
    native.load_adapter("b", adapters["b"][0])
    for cached in (0, 32):
        responses = native.infer([under(name) for name in cold], GREEDY)
        assert list(map(bits, responses)) == list(map(bits, cold.values()))
        assert {each.usage.prompt_tokens_details.cached_tokens for each in responses} == {cached}
    for name, (_, adapted) in adapters.items():
        assert_greedy_like(adapted, cold[name])
        (score,) = native.score([(under(name), token_ids(cold[name])[0])])
        assert score.tokens == cold[name].choices[0].logprobs.content


def test_the_cache_follows_an_adapters_content_and_not_its_name(native, adapters, cold, tmp_path):
    one(native, under("a"), **GREEDY)
    native.load_adapter("same", shutil.copytree(adapters["a"][0], tmp_path / "adapter"))
    assert one(native, under("same"), **GREEDY).usage.prompt_tokens_details.cached_tokens == 32
    assert native.adapters["same"] == native.adapters["a"]
    native.load_adapter("same", shutil.copytree(adapters["b"][0], tmp_path / "adapter", dirs_exist_ok=True))
    assert [bits(one(native, under(name), **GREEDY)) for name in ("same", "a")] == [bits(cold["b"]), bits(cold["a"])]


def test_requests_keep_the_adapter_that_they_were_made_with(folder, adapters, cold):
    with load_engine(folder, "native", max_num_seqs=1) as engine:
        engine.load_adapter("a", adapters["a"][0])
        blocker, queued = engine.submit("Hi", {"ignore_eos": True, "n": 1024}), engine.submit(under("a"), GREEDY)
        engine.load_adapter("a", adapters["b"][0])
        replaced = engine.submit(under("a"), GREEDY)
        engine.unload_adapter("a")
        assert blocker.cancel() and engine.adapters == {}
        assert (bits(queued.result(30)), bits(replaced.result(30))) == (bits(cold["a"]), bits(cold["b"]))
        wait_until(lambda: is_idle(engine) and not engine._adapters._loaded)


def test_a_search_keeps_its_adapter(native, adapters):
    config = {"num_beams": 2, "max_tokens": 30, "min_tokens": 30}
    expected, search = one(native, under("a"), **config), native.submit(under("a"), config)
    native.load_adapter("a", adapters["b"][0])
    assert token_ids(search.result(30)) == token_ids(expected) != token_ids(one(native, under("a"), **config))


def test_an_unknown_adapter_is_refused(native):
    with pytest.raises(InvalidRequestError, match="unknown adapter 'aa'; did you mean 'a'"):
        native.submit(under("aa"))
    with pytest.raises(InvalidRequestError, match="unknown adapter"):
        native.unload_adapter("b")
