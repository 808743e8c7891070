"""Constraints, adapters and new weights in real vLLM, on a tiny model. Runs only where vLLM is installed."""

import importlib.util
import os
import shutil
import sys

import pytest
import tiny
from checks import assert_greedy_like, ids, one, token_ids
from server_process import serving
from steering_cases import CASES, TOOLS_TEMPLATE

from framework import InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.testing import check_engine

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM, in an environment of its own")

PROMPT = tiny.random_ids(300)  # long enough to fill a block of the prefix cache
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": True}


@pytest.fixture(scope="module")
def model():
    return tiny.random_model(hidden_size=64, num_attention_heads=2, intermediate_size=128, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    return tiny.save(tmp_path_factory.mktemp("tiny"), model, tiny.byte_tokenizer(template=TOOLS_TEMPLATE))


def under(adapter):
    return InferRequest(prompt_token_ids=PROMPT, adapter=adapter)


class Checks:
    @pytest.mark.parametrize("case", CASES)
    def test_a_constraint_is_kept(self, engine, case):
        CASES[case](engine, seed=1)

    def test_logprobs_under_a_constraint_are_flagged_because_they_follow_it(self, engine):
        response = one(engine, "Hi", choices=["a"], logprobs=True)
        assert (response.inexact, response.choices[0].logprobs.content[0].logprob) == (["logprobs"], 0)

    def test_a_budget_gives_a_local_engines_tokens(self, engine, folder):
        request, config = InferRequest(prompt="Hi<think>"), {"thinking_token_budget": 5, "temperature": 0}
        with load_engine(folder, "transformers") as reference:
            found, expected = (one(each, request, max_tokens=24, **config) for each in (engine, reference))
        assert token_ids(found) == token_ids(expected)
        assert one(engine, request, choices=["yes"], **config).text == "yes"

    def test_scores_and_searches(self, engine):
        names = ["prompt_logprobs", "no_tokens", "scoring", "stop", "stream_joins", "cancel_stops_work"]
        assert check_engine(engine, only=names, tolerance=0.01).named("passed") == names
        assert len(one(engine, "Hi", num_beams=2, n=2, max_tokens=3).choices) == 2

    def test_an_adapter_replaced_under_its_name_and_path_is_not_served_from_the_cache(self, engine, model, tmp_path):
        for seed in (1, 2):
            shutil.rmtree(tmp_path)
            adapted = tiny.random_adapter(tmp_path, model, seed, r=8)
            engine.load_adapter("a", tmp_path)
            assert_greedy_like(adapted, one(engine, under("a"), **GREEDY))
            assert_greedy_like(model, one(engine, under(None), **GREEDY))
        with pytest.raises(LoadError):
            engine.load_adapter("a", tmp_path.parent)
        assert list(engine.adapters) == ["a"]
        engine.unload_adapter("a")
        with pytest.raises(InvalidRequestError, match="adapter 'a'"):
            engine.submit(under("a")).result()


class TestInProcess(Checks):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(folder):
        with load_engine(folder, "vllm", dtype="float32", enforce_eager=True, enable_lora=True) as engine:
            yield engine

    def test_new_weights_are_checked_first_and_serve_later_requests(self, engine, model, folder, tmp_path):
        new, adapted = tiny.nudged(model), tiny.random_adapter(tmp_path, model, r=8)
        engine.load_adapter("a", tmp_path)
        weights = new.state_dict()
        for bad in ({**weights, "model.norm.weight": weights["lm_head.weight"]}, list(weights.items())[2:], 7):
            with pytest.raises(InvalidRequestError):
                engine.update_weights(bad)
        before = engine.submit(ids(PROMPT), GREEDY | {"max_tokens": 50, "ignore_eos": True})
        assert engine.update_weights(new.named_parameters()) == 1
        after = one(engine, ids(PROMPT), **GREEDY)
        assert (before.result().weight_version, after.weight_version) == (0, 1)
        assert_greedy_like(model, before.result())
        assert_greedy_like(new, after)
        assert engine.update_weights(folder) == engine.weight_version == 2
        assert_greedy_like(adapted, one(engine, under("a"), **GREEDY))

    def test_sleep_needs_its_option(self, engine):
        with pytest.raises(UnsupportedError, match="enable_sleep_mode"):
            engine.sleep()


class TestServer(Checks):
    @pytest.fixture(scope="class")
    @staticmethod
    def url(folder):
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, "--dtype=float32"]
        flags = ["--enforce-eager", "--enable-lora", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
        flags += ['--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}']
        with serving(*command, *flags, seconds=600, env=os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as url:
            yield url

    @pytest.fixture(scope="class")
    @staticmethod
    def engine(folder, url):
        with load_engine(folder, "vllm", base_url=url) as engine:
            yield engine

    @pytest.mark.parametrize("case", CASES)
    def test_a_constraint_is_kept_on_its_openai_routes(self, folder, url, case):
        with load_engine(folder, base_url=url, tokenizer=False) as engine:
            CASES[case](engine, seed=1)
