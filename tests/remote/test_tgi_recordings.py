"""Replies recorded from real TGI servers, from its own repository. They are not part of this one."""

import json
from types import SimpleNamespace

import public_data
import pytest
from mock_openai import CHAT
from mock_tgi import MockTGI

from framework import EngineError, InferRequest, RequestConfig, load_engine
from framework_remote.clients.tgi import read_reply
from framework_remote.relay import ChildRequest

DATA = public_data.FOLDER / "tgi"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="needs TGI's recorded replies")


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def read(reply, prompt=()):
    request = SimpleNamespace(config=RequestConfig(logprobs=True), prompt_token_ids=list(prompt))
    return read_reply(reply, ChildRequest(request=request, scores_prompt=bool(prompt)))


@pytest.mark.parametrize(
    ("name", "finish"),
    [
        ("bloom_560m", "length"),
        ("bloom_560m_all_params", "length"),
        ("flash_llama_all_params", "stop"),
        ("flash_llama_grammar_regex", "length"),
        ("flash_llama_simple", "length"),
    ],
)
def test_generate(name, finish):
    details = (reply := recorded(name))["details"]
    delta = read(reply, [entry["id"] for entry in details["prefill"]])
    for tokens, entries in [(delta.tokens, details["tokens"]), (delta.scored_prompt or [], details["prefill"][1:])]:
        assert [(token.id, token.logprob) for token in tokens] == [(each["id"], each["logprob"]) for each in entries]
    assert (delta.finish, delta.completion_tokens) == (finish, len(delta.tokens))


def test_a_truncated_prompt_is_noticed():
    whole_prompt = [entry["id"] for entry in recorded("bloom_560m")["details"]["prefill"]]
    with pytest.raises(EngineError, match="truncates"):
        read(recorded("bloom_560m_all_params"), whole_prompt)


def test_a_chat_stream_with_usage(hosted, connect):
    hosted.routes[CHAT] = lambda _: iter(recorded("chat_openai_usage"))
    response = connect().submit("Hi").result()
    assert (response.text, response.choices[0].finish_reason, response.usage.total_tokens) == ("OK!", "stop", 42)


@pytest.mark.parametrize("index", range(4))
def test_a_completion_stream(hosted, connect, index):
    events = [
        each for each in recorded("flash_llama_completion_many_prompts_stream") if each["choices"][0]["index"] == index
    ]
    hosted.routes["/v1/completions"] = lambda _: iter(events)
    response = connect().submit(InferRequest(prompt="Hi"), {"max_tokens": 10}).result()
    assert response.text == "".join(each["choices"][0]["text"] for each in events)
    assert (response.choices[0].finish_reason, response.usage.completion_tokens) == ("length", 10)


def test_a_tool_call_stream_that_never_says_why_it_ended(hosted, connect):
    hosted.routes[CHAT] = lambda _: iter(recorded("flash_llama_grammar_tools_choice_stream"))
    deltas = []
    with pytest.raises(EngineError, match="ended before"):
        deltas.extend(chunk.choices[0].delta for chunk in connect().submit("Hi"))
    assert "location" in json.loads("".join(delta.tool_calls[0]["function"]["arguments"] for delta in deltas))


def test_only_parameters_that_tgi_describes_are_sent(folder, keep):
    server = keep(MockTGI(folder))
    config = {"top_k": 2, "top_p": 0.5, "repetition_penalty": 2, "frequency_penalty": 1, "top_logprobs": 1}
    keep(load_engine(folder, "tgi", base_url=server.url)).infer(["Hi"], {"max_tokens": 1, **config})
    described = recorded("openapi")["components"]["schemas"]["GenerateParameters"]["properties"]
    assert server.bodies("/generate")[0]["parameters"].keys() <= described.keys()
