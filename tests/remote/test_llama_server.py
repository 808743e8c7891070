"""The openai backend against a real llama-server: LLAMA_SERVER, or the one on PATH."""

import os
import shutil

import pytest
import tiny
import torch
from checks import logprobs_of, one, token_ids, wait_until
from gguf_file import write_gguf
from httpx2 import get
from parity import assert_same_answers
from server_process import serving

from framework import InferRequest, LoadError, load_engine
from framework.testing import check_engine

PROGRAM = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs llama-server (conda-forge's llama.cpp), or LLAMA_SERVER")

# A float32 cache and plain attention, so that logprobs can be held to a local backend's.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--cache-ram", 0)


def serve(folder, slots=4):
    file = write_gguf(folder, folder / f"{folder.name}.gguf")
    return serving(PROGRAM, "-m", file, "-c", slots * tiny.CONTEXT, "-np", slots, "-t", 1, *EXACT)


@pytest.fixture(scope="module")
def copy(tmp_path_factory, model):
    return tiny.save(tmp_path_factory.mktemp("tiny"), model)


@pytest.fixture(scope="module")
def url(copy):
    with serve(copy) as url:
        yield url


@pytest.fixture(scope="module")
def engine(copy, url):
    with load_engine(copy, base_url=url) as engine:
        yield engine


@pytest.fixture(scope="module")
def ascii_copy(tmp_path_factory):
    """A model that writes only ASCII, since the server's OpenAI routes fail on an output that is not UTF-8."""
    model, tokenizer = tiny.random_model(), tiny.byte_tokenizer()
    unwanted = [key for key in range(tiny.VOCAB) if not tokenizer.decode([key]).isascii()]
    with torch.no_grad():  # one feature is the same for every token, and counts against the unwanted ones
        model.model.embed_tokens.weight[:, 0] = 1
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[unwanted, 0] = -40
    return tiny.save(tmp_path_factory.mktemp("ascii"), model)


@pytest.fixture(scope="module")
def ascii_url(ascii_copy):
    with serve(ascii_copy) as url:
        yield url


def test_the_kit_passes_with_a_tokenizer(engine):
    report = check_engine(engine, tolerance=0.01)
    print(report)
    assert report.ok, str(report)


def test_the_kit_passes_on_the_openai_routes(ascii_url):
    with load_engine("ascii", base_url=f"{ascii_url}/v1") as engine:
        assert one(engine, "Hi", max_tokens=1).choices[0].token_ids is None
        report = check_engine(engine, tolerance=0.01)
    print(report)
    assert report.ok, str(report)


@pytest.mark.parametrize("prompt", ["Hi", InferRequest(prompt="Once")], ids=["chat", "completion"])
def test_the_plain_protocol_gives_the_same_text(ascii_copy, ascii_url, prompt):
    config = {"temperature": 0, "max_tokens": 12, "top_logprobs": 2}
    with load_engine(ascii_copy, base_url=ascii_url) as engine:
        expected = one(engine, prompt, **config)
    for options in ({}, {"tokenizer": ascii_copy}):
        with load_engine("any", base_url=ascii_url, server="generic", **options) as engine:
            for response in (one(engine, prompt, **config), engine.submit(prompt, config).result()):
                assert (response.text, response.usage.total_tokens) == (expected.text, expected.usage.total_tokens)
                assert logprobs_of(response).tolist() == pytest.approx(logprobs_of(expected).tolist(), abs=0.01)


@pytest.mark.parametrize("fields", [{}, {"top_logprobs": 3}, {"repetition_penalty": 1.7}], ids=str)
def test_answers_are_a_local_backends(engine, reference, fields):
    assert (engine.info.backend, engine.info.server) == ("openai", "llama.cpp")
    assert_same_answers(engine, reference, tolerance=0.01, **fields)


@pytest.mark.parametrize("text", ["\u00e9", "\u6771"], ids=["two bytes", "three bytes"])
def test_tokens_that_the_stream_leaves_out_are_found(engine, reference, text):
    """Biased towards a character's bytes, the model writes whole characters, broken ones, and ends inside one."""
    config = {"max_tokens": 12, "logit_bias": dict.fromkeys(engine.tokenize(text), 30), "logprobs": True}
    texts = []
    for seed in range(8):
        plain = one(engine, "Hi", seed=seed, **config | {"logprobs": False})
        streamed = engine.submit("Hi", config | {"seed": seed}).result()
        assert token_ids(streamed) == token_ids(plain)
        for at, entry in enumerate(streamed.choices[0].logprobs.content):
            prefix = InferRequest(prompt_token_ids=plain.prompt_token_ids + plain.choices[0].token_ids[:at])
            forced = one(reference, prefix, max_tokens=1, logit_bias={entry.token_id: 1e3}, logprobs=True)
            assert entry.logprob == pytest.approx(forced.choices[0].logprobs.content[0].logprob, abs=0.01)
        texts.append(streamed.text)
    assert text in "".join(texts) and "\ufffd" in "".join(texts)


def test_cancelling_frees_the_servers_slot(engine, url):
    handle = engine.submit("Hi", {"ignore_eos": True, "n": 16})
    next(stream := iter(handle))
    stream.close()
    wait_until(lambda: not any(slot["is_processing"] for slot in get(f"{url}/slots", trust_env=False).json()))
    assert engine.stats().running == 0


def test_another_models_tokenizer_is_refused(copy, url):
    with pytest.raises(LoadError, match="another tokenizer"):
        load_engine(copy, base_url=url, tokenizer=tiny.metaspace_tokenizer())
