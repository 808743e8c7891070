"""A hosted API, which offers no tokenizer."""

import base64
import json

import public_data
import pytest
import tiny
from checks import ids, one
from hypothesis import given
from hypothesis import strategies as st
from mock_openai import CHAT, FIELDS, chunk, usage, whole
from mock_server import Reply

from framework import InferRequest, InvalidRequestError, UnsupportedError
from framework.pipeline.output.deltas import merge_delta

COMPLETIONS = "/v1/completions"
PNG = b"\x89PNG\r\n\x1a\n and so on"
SPECIFICATION = public_data.FOLDER / "openai-openapi.json"


def test_it_gets_what_the_caller_set_and_the_rest_stays_unknown(hosted, connect):
    engine = connect()
    response = one(engine, "Name a river.", temperature=0.5, top_k=0)
    messages = [{"role": "user", "content": "Name a river."}]
    assert hosted.bodies(CHAT) == [{"model": "echo", "messages": messages, "stream": False, "temperature": 0.5}]
    assert (engine.info.backend, response.text, response.usage.total_tokens) == ("openai", "Name a river.", 10)
    unknown = [response.prompt_token_ids, response.choices[0].token_ids, response.config.seed, response.config.top_p]
    assert unknown == [None] * 4
    assert (response.system_fingerprint, response.inexact, response.timings.time_between_tokens) == ("fp_1", [], None)


def test_neutral_defaults_are_sent(hosted, connect):
    one(connect(generation_config="neutral", server="openai"), "Hi", max_tokens=5)
    expected = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "max_completion_tokens": 5}
    assert expected.items() <= hosted.bodies(CHAT)[0].items()


@pytest.mark.skipif(not SPECIFICATION.exists(), reason="needs OpenAI's API description")
def test_the_mock_takes_only_fields_that_openai_describes():
    schemas = json.loads(SPECIFICATION.read_text())["components"]["schemas"]

    def fields(schema):
        schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        return set(schema.get("properties", ())).union(*map(fields, schema.get("allOf", ())))

    assert FIELDS - {"prompt"} <= fields(schemas["CreateChatCompletionRequest"])


def test_the_last_chunk_keeps_its_text_logprobs_and_reason(connect):
    engine, config = connect(), {"max_tokens": 2, "top_logprobs": 1}
    chunks = list(handle := engine.submit("a b c", config))
    assert "".join(part.text for part in chunks) == "a b" and chunks[-1].usage.completion_tokens == 2
    for response in (handle.result(), one(engine, "a b c", **config)):
        choice = response.choices[0]
        assert (response.text, choice.finish_reason, choice.stop_reason) == ("a b", "length", None)
        entries = [
            (each.token, each.bytes, [top.token for top in each.top_logprobs]) for each in choice.logprobs.content
        ]
        assert entries == [("a", [97], ["a"]), (" b", [32, 98], [" b"])]


def test_each_choice_and_each_repeat_gets_its_own_seed(hosted, connect):
    responses = connect().infer(["a b"] * 2, {"n": 3, "seed": 5}, use_tqdm=False)
    seeds = [body["seed"] for body in hosted.bodies(CHAT)]
    assert len(set(seeds)) == 6 and 5 in seeds
    assert (responses[0].usage.prompt_tokens, responses[0].usage.completion_tokens) == (7, 6)
    assert responses[0].inexact == ["seed"]


@pytest.mark.parametrize(
    ("config", "text", "inexact"),
    [
        ({"stop": "o t"}, "one tw", []),
        ({"stop": "o t", "include_stop_str_in_output": True}, "one two t", ["usage"]),
        ({"stop": [*"wxyz", "e t"]}, "on", ["usage"]),
        ({"stop": ["two", "e two"]}, "on", ["usage"]),
        ({"stop": ["three", "two"]}, "one ", []),
        ({"stop": "three!", "include_stop_str_in_output": True}, "one two three", []),
    ],
)
def test_stops(connect, config, text, inexact):
    engine = connect()
    for response in (one(engine, "one two three", **config), engine.submit("one two three", config).result()):
        assert (response.text, response.choices[0].finish_reason, response.inexact) == (text, "stop", inexact)


def test_a_stop_that_the_server_leaves_in_is_removed(hosted, connect):
    hosted.routes[CHAT] = lambda _: whole("north; and", "length")
    choice = one(connect(), "Hi", stop=";").choices[0]
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == ("north", "stop", ";")


def test_a_character_split_between_events_is_joined(hosted, connect):
    halves = [json.dumps(chunk(content=half)) for half in ("a\ud83e", "\udd80")]
    hosted.routes[CHAT] = lambda _: iter([*halves, chunk("stop")])
    assert [part.text for part in connect().submit("Hi") if part.text] == ["a", "\U0001f980"]


def test_reasoning_and_a_filtered_answer_are_kept_for_what_they_are(hosted, connect):
    hosted.routes[CHAT] = lambda _: iter([*(chunk(reasoning_content=word) for word in "hm"), chunk("content_filter")])
    choice = connect().submit("Hi").result().choices[0]
    assert (choice.message.content, choice.message.reasoning_content, choice.finish_reason) == (
        "",
        "hm",
        "content_filter",
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.text("ab", max_size=3))))
def test_tool_calls_join_however_their_deltas_interleave(parts):
    message = {}
    for index, text in parts:
        merge_delta(message, {"tool_calls": [{"index": index, "function": {"name": "f", "arguments": text}}]})
    joined = {call["index"]: call["function"] for call in message.get("tool_calls", ())}
    texts = {index: "".join(text for at, text in parts if at == index) for index, _ in parts}
    assert joined == {index: {"name": "f", "arguments": text} for index, text in texts.items()}


def test_logprobs_that_do_not_come_are_not_passed_over(hosted, connect):
    hosted.routes[CHAT] = lambda _: whole("Hi")
    with pytest.raises(UnsupportedError, match="left out the logprobs"):
        connect().submit("Hi", {"logprobs": True}).result()


def completion(prompt_tokens):
    logprobs = {"tokens": [" a"], "token_logprobs": [-1.0], "top_logprobs": [{" b": -0.5, " a": -1.0}]}
    choice = {"text": " a", "logprobs": logprobs, "finish_reason": "length"}
    return {"choices": [choice], "usage": usage(1, prompt_tokens)}


def test_raw_text_goes_to_the_completions_route(hosted, connect):
    hosted.routes[COMPLETIONS] = lambda _: completion(1)
    choice = one(connect(), InferRequest(prompt="Once"), top_logprobs=1).choices[0]
    assert hosted.bodies(COMPLETIONS) == [
        {"model": "echo", "prompt": "Once", "stream": False, "max_tokens": None, "logprobs": 1}
    ]
    assert (choice.logprobs.content[0].top_logprobs[0].token, choice.stop_reason) == (" b", "server")


def test_with_a_tokenizer_it_gets_ids_and_the_checkpoints_defaults(hosted, connect, tmp_path, model):
    hosted.routes[COMPLETIONS] = lambda body: completion(len(body["prompt"]))
    engine = connect(tokenizer=tiny.save(tmp_path, model, generation={"temperature": 0.3}))
    response, (body,) = one(engine, "Hi"), hosted.bodies(COMPLETIONS)
    assert body["prompt"] == response.prompt_token_ids == engine.tokenize([{"role": "user", "content": "Hi"}])
    assert (body["temperature"], body["max_tokens"]) == (0.3, tiny.CONTEXT - len(body["prompt"]))


def test_images_go_with_the_last_user_message(hosted, connect, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    one(connect(), InferRequest([{"role": "user", "content": "What?"}], images=[path, PNG, url]))
    parts = [{"type": "image_url", "image_url": {"url": url}}] * 3
    assert hosted.bodies(CHAT)[0]["messages"][0]["content"] == [*parts, {"type": "text", "text": "What?"}]


@pytest.mark.parametrize(
    ("image", "message"),
    [("no/such.png", "cannot read"), (b"text", "not a PNG"), (3, "not int"), (PNG * 2**21, "32 MiB")],
    ids=["missing", "text", "number", "huge"],
)
def test_a_bad_image(image, message):
    with pytest.raises(InvalidRequestError, match=message):
        InferRequest(prompt="Hi", images=[image])


@pytest.mark.parametrize(
    ("owner", "asked", "config", "message"),
    [
        ("someone", "Hi", {"top_k": 5}, "cannot do top_k; backends that can: native"),
        ("someone", "Hi", {"stop_token_ids": [1]}, "stop_token_ids.*that can: native"),
        ("someone", "Hi", {"extra_body": {"user": "\ud800"}}, "JSON|unicode"),
        ("someone", "Hi", {"skip_special_tokens": False}, "skip_special_tokens"),
        ("someone", "Hi", {"prompt_logprobs": 0}, "prompt_logprobs"),
        ("someone", "Hi", {"extra_body": {"messages": []}}, "cannot set 'messages'"),
        ("someone", "Hi", {"extra_body": {"n": 2}}, "cannot set 'n'"),
        ("someone", ids([1]), {}, "need a tokenizer"),
        ("someone", "\ud800", {}, "not valid Unicode"),
        ("someone", {"prompt": ""}, {}, "empty"),
        ("someone", [{"role": "user", "content": "Hi", "at": object()}], {}, "JSON"),
        ("someone", InferRequest([{"role": "user", "content": "Hi"}], continue_final_message=True), {}, "continue"),
        ("library", "Hi", {"logit_bias": {1: 1}}, "logit_bias"),
        ("library", {"prompt": "Once"}, {}, "chat template"),
        ("lmdeploy", "Hi", {"presence_penalty": 1}, "presence_penalty"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_work(hosted, connect, owner, asked, config, message):
    hosted.owner = owner
    with pytest.raises((UnsupportedError, InvalidRequestError), match=message):
        connect().infer(["Hi", asked], [{}, config])
    assert {seen.path for seen in hosted.seen} <= {"/v1/models", "/api/version"}


@pytest.mark.parametrize("options", [{"chat_template": "{{ messages }}"}, {"max_model_len": 9}, {"revision": "v1"}])
def test_an_option_that_needs_a_tokenizer_is_not_ignored(connect, options):
    with pytest.raises(InvalidRequestError, match="needs a tokenizer"):
        connect(**options)


@pytest.mark.parametrize(
    "listing", [Reply({}, 404), Reply({}, 400), Reply({}, 403), Reply(b"<html>"), Reply({})], ids=repr
)
def test_a_server_need_not_list_its_models(hosted, connect, listing):
    hosted.routes["/v1/models"] = lambda _: listing
    assert one(connect(), "Hi").text == "Hi"


def test_reasoning_tokens_are_summed_over_the_choices(hosted, connect):
    counted = usage(9) | {"completion_tokens_details": {"reasoning_tokens": 8}}
    engine = connect()
    assert one(engine, "Hi").usage.completion_tokens_details is None
    hosted.routes[CHAT] = lambda _: whole("Hi") | {"usage": counted}
    assert one(engine, "Hi", n=2).usage.completion_tokens_details.reasoning_tokens == 16
    assert list(engine.submit("Hi"))[-1].usage.completion_tokens_details.reasoning_tokens == 8
