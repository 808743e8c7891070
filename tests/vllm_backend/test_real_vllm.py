"""Real vLLM, in process and as a server. Runs only where vLLM is installed; docs/remote.md has a recipe for CPUs."""

import importlib.util
import os
import sys

import pytest
import transformers
from checks import one, token_ids
from parity import assert_same_answers, assert_scores_prompt
from server_process import serving

from framework import InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.testing import check_engine

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM, in an environment of its own")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARGUMENTS = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True}
KEY = "key-of-the-test-server"


def serve(*flags):
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL, "--dtype=float32"]
    flags = ("--max-model-len=1024", "--enforce-eager", "--enable-prompt-tokens-details", "--api-key", KEY, *flags)
    return serving(*command, *flags, seconds=600, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"})


@pytest.fixture(scope="module")
def reference():
    with load_engine(MODEL, "transformers", dtype="float32") as engine:
        yield engine


class Checks:
    def test_the_kit_passes(self, engine):
        report = check_engine(engine, tolerance=0.01)
        print(report)
        assert report.ok, str(report)

    @pytest.mark.parametrize(
        "fields",
        [
            {"top_logprobs": 3},
            {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5},
            {"stop": [" the", ","], "n": 2},
            {"logit_bias": {2: 100}, "min_tokens": 3, "logprobs": True},
        ],
        ids=str,
    )
    def test_answers_are_a_local_backends(self, engine, reference, fields):
        assert_same_answers(engine, reference, **fields)

    def test_the_prompts_logprobs(self, engine):
        assert_scores_prompt(engine, transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), 2)

    def test_flushing_forgets_a_cached_prompt(self, engine):
        def cached():
            return one(
                engine, InferRequest(prompt="word " * 400), max_tokens=1
            ).usage.prompt_tokens_details.cached_tokens

        cached()
        assert cached() > 0
        engine.flush_cache()
        assert cached() == 0

    def test_too_many_candidates_are_refused(self, engine):
        with pytest.raises((UnsupportedError, InvalidRequestError), match="20"):
            engine.submit("Hi", {"top_logprobs": 21}).result()


class TestInProcess(Checks):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine():
        with load_engine(MODEL, "vllm", tensor_parallel_size=1, max_num_seqs=64, **ARGUMENTS) as engine:
            yield engine

    def test_engine_arguments_pass_through_and_unknown_ones_do_not(self, engine):
        assert (engine.info.dtype, engine.info.max_model_len) == ("float32", 1024)
        with pytest.raises(InvalidRequestError, match="did you mean 'gpu_memory_utilization'"):
            load_engine(MODEL, "vllm", gpu_memory_utilisation=0.5)

    def test_cancelling_aborts_in_vllm(self, engine):
        stream = iter(engine.submit("Hi", {"ignore_eos": True, "n": 3}))
        next(stream)
        stream.close()
        one(engine, "Hi", max_tokens=2)
        assert engine._worker._llm.get_num_unfinished_requests() == 0


class TestServer(Checks):
    @pytest.fixture(scope="class")
    @staticmethod
    def url():
        with serve() as url:
            yield url

    @pytest.fixture(scope="class")
    @staticmethod
    def engine(url):
        with load_engine(MODEL, "vllm", base_url=url, api_key=KEY) as engine:
            yield engine

    def test_the_openai_backend_knows_it(self, engine, url):
        config = {"temperature": 0, "max_tokens": 8, "top_logprobs": 2, "repetition_penalty": 1.3}
        with load_engine(MODEL, base_url=url, api_key=KEY) as other:
            assert token_ids(one(other, "Hi", **config)) == token_ids(one(engine, "Hi", **config))

    def test_the_kit_passes_on_its_openai_routes(self, url):
        with load_engine(MODEL, base_url=url, api_key=KEY, tokenizer=False) as engine:
            report = check_engine(engine, tolerance=0.01)
        print(report)
        assert report.ok, str(report)

    def test_a_wrong_key_or_model_fails_the_load(self, url):
        with pytest.raises(LoadError, match="401"):
            load_engine(MODEL, "vllm", base_url=url, api_key="another-key")
        with pytest.raises(LoadError, match=f"did you mean '{MODEL}'"):
            load_engine(MODEL.replace("135", "360"), "vllm", base_url=url, api_key=KEY)


def test_a_server_that_gives_processed_logprobs_is_found_out():
    with (
        serve("--logprobs-mode=processed_logprobs") as url,
        load_engine(MODEL, "vllm", base_url=url, api_key=KEY) as engine,
    ):
        assert one(engine, "Hi", max_tokens=2).text
        with pytest.raises(UnsupportedError, match="raw logprobs"):
            engine.submit("Hi", {"logprobs": True}).result()


def test_an_engine_loaded_for_processed_logprobs_gives_only_those():
    with load_engine(MODEL, "vllm", logprobs_mode="processed_logprobs", **ARGUMENTS) as engine:
        config = {"max_tokens": 1, "top_k": 1, "logprobs": True}
        assert one(engine, "Hi", logprobs_mode="processed", **config).choices[0].logprobs.content[0].logprob == 0
        with pytest.raises(UnsupportedError, match="processed"):
            one(engine, "Hi", **config)
