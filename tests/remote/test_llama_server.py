"""The openai backend against a real llama-server: LLAMA_SERVER, or the one on PATH."""

import json
import os
import shutil

import gguf
import pytest
import tiny
import torch
from checks import assert_greedy_like, logprobs_of, one, token_ids, wait_until
from gguf_file import write_gguf
from httpx2 import get
from parity import assert_same_answers
from server_process import serving
from steering_cases import CASES, TOOLS_TEMPLATE, asking

from framework import BatchError, InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine
from framework.testing import check_engine

PROGRAM = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs llama-server (conda-forge's llama.cpp), or LLAMA_SERVER")

# A float32 cache and plain attention, so that logprobs can be held to a local backend's.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--cache-ram", 0)


def serve(folder, *flags, slots=4):
    file = write_gguf(folder, folder / f"{folder.name}.gguf")
    return serving(PROGRAM, "-m", file, "-c", slots * tiny.CONTEXT, "-np", slots, "-t", 1, *EXACT, *flags)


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
    with load_engine("default", base_url=f"{ascii_url}/v1") as engine:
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
    wait_until(lambda: engine.stats().running == 0)


def test_another_models_tokenizer_is_refused(copy, url):
    with pytest.raises(LoadError, match="another tokenizer"):
        load_engine(copy, base_url=url, tokenizer=tiny.metaspace_tokenizer())


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"regex"}))
def test_a_constraint_is_kept(copy, url, case):
    with load_engine(copy, base_url=url, chat_template=TOOLS_TEMPLATE) as engine:
        CASES[case](engine, seed=1, logprobs=True)


@pytest.mark.parametrize("case", ["json_schema", "choices", "grammar"])
def test_a_constraint_is_kept_on_the_openai_routes(ascii_url, case):
    with load_engine("default", base_url=ascii_url) as engine:
        CASES[case](engine, seed=1)


def test_tools_that_the_servers_template_would_ignore_are_refused(ascii_url):
    with (
        load_engine("default", base_url=ascii_url) as engine,
        pytest.raises(InvalidRequestError, match="ignores tools"),
    ):
        engine.submit(asking())


@pytest.mark.parametrize("config", [{"regex": "a"}, {"grammar": 'start: "a"'}], ids=["regex", "lark"])
def test_what_is_not_gbnf_is_refused(engine, config):
    with pytest.raises(UnsupportedError):
        engine.submit("Hi", config)


def test_a_keyword_that_the_server_drops_is_caught(engine):
    schema = {"type": "integer", "minimum": 100, "maximum": 999, "multipleOf": 500}
    with pytest.raises(BatchError, match="multipleOf does not hold"):
        one(engine, "Hi", json_schema=schema, seed=1, n=3)


def test_a_budget_gives_a_local_engines_tokens(engine, reference):
    request, config = InferRequest(prompt="Hi<think>"), {"thinking_token_budget": 5, "temperature": 0, "max_tokens": 24}
    found, expected = (one(each, request, **config) for each in (engine, reference))
    assert token_ids(found) == token_ids(expected)
    message = one(engine, request, choices=["yes"], **config).choices[0].message
    assert (message.reasoning_content, message.content) == (expected.choices[0].message.reasoning_content, "yes")


def test_scores_are_a_local_backends(engine, reference):
    pairs = [("good", " night, caf\u00e9 \u6771</s>!"), ("", "a")]
    for found, expected in zip(engine.score(pairs), reference.score(pairs), strict=True):
        assert [each.logprob for each in found.tokens] == pytest.approx(
            [each.logprob for each in expected.tokens], abs=0.01
        )
        assert found.is_greedy == expected.is_greedy


def write_adapter(folder, model, path):
    """On the MLP, whose weights llama.cpp lays out as transformers does. Returns PEFT's model."""
    adapted = tiny.random_adapter(folder, model, target_modules=["down_proj"])
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", json.loads((folder / "adapter_config.json").read_text())["lora_alpha"])
    for index, layer in enumerate(adapted.base_model.model.model.layers):
        for half in "AB":
            weight = getattr(layer.mlp.down_proj, f"lora_{half}")["default"].weight
            writer.add_tensor(f"blk.{index}.ffn_down.weight.lora_{half.lower()}", weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return adapted


def test_an_adapter_is_named_as_its_file(model, tmp_path):
    folder = tiny.save(tmp_path / "base", model)
    adapted = write_adapter(tmp_path / "peft", model, tmp_path / "poet.gguf")
    flags = ("--lora-scaled", f"{tmp_path / 'poet.gguf'}:0")
    with serve(folder, *flags, slots=1) as url, load_engine(folder, base_url=url) as engine:
        for name, oracle in (("poet", adapted), (None, model), ("poet", adapted)):
            request = InferRequest(prompt="Once upon a time", adapter=name)
            assert_greedy_like(oracle, one(engine, request, temperature=0, max_tokens=4, logprobs=True))
        with pytest.raises(InvalidRequestError, match="did you mean 'poet'"):
            engine.submit(InferRequest(prompt="Hi", adapter="poets")).result()


@pytest.mark.parametrize("options", [{"backend": "anthropic"}, {"api": "responses"}], ids=["messages", "responses"])
def test_its_other_apis_give_the_chat_routes_text(ascii_url, keep, options):
    chat, other = (keep(load_engine("default", base_url=ascii_url, **each)) for each in ({}, options))
    expected = one(chat, "Hi", max_tokens=12, temperature=0)
    for found in (
        one(other, "Hi", max_tokens=12, temperature=0),
        other.submit("Hi", {"max_tokens": 12, "temperature": 0}).result(),
    ):
        assert (found.text, found.choices[0].finish_reason) == (expected.text, expected.choices[0].finish_reason)
        assert found.usage.total_tokens == expected.usage.total_tokens
