"""Schemas, tools and reasoning on a chat API that keeps its tokenizer."""

import pytest
from checks import one
from mock_openai import CHAT, chunk, whole
from steering_cases import Verdict, asking

from framework import EngineError, InferRequest, UnsupportedError

MILES = '{"unit": "miles"}'


def call(name="walk", arguments=MILES):
    return {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


def replying(hosted, calls, finish="tool_calls"):
    """Whole, or streamed a character at a time."""

    def route(body):
        if not body["stream"]:
            return whole(None, finish, tool_calls=calls)
        deltas = []
        for index, each in enumerate(calls):
            deltas.append({**each, "index": index, "function": {"name": each["function"]["name"]}})
            deltas += [{"index": index, "function": {"arguments": part}} for part in each["function"]["arguments"]]
        return iter([*(chunk(tool_calls=[delta]) for delta in deltas), chunk(finish)])

    hosted.routes[CHAT] = route


def test_a_schema_is_sent_as_strict_only_where_openai_allows(hosted, connect):
    engine = connect()
    assert one(engine, '{"sure": true, "stars": 2}', json_schema=Verdict).parsed == Verdict(sure=True, stars=2)
    assert one(engine, "{}", json_schema={"type": "object", "properties": {"a": {}}}).parsed == {}
    assert [body["response_format"]["json_schema"]["strict"] for body in hosted.bodies(CHAT)] == [True, False]


@pytest.mark.parametrize("said", ["Sure!", '{"sure": 1}'])
def test_an_answer_against_its_schema_fails(connect, said):
    with pytest.raises(EngineError, match="did not enforce json_schema"):
        connect().submit(said, {"json_schema": Verdict}).result()


def test_a_refusal_is_not_blamed_on_the_schema(hosted, connect):
    hosted.routes[CHAT] = lambda _: whole(None, refusal="No.")
    message = one(connect(), "Hi", json_schema=Verdict).choices[0].message
    assert (message.refusal, message.parsed) == ("No.", None)


@pytest.mark.parametrize(
    ("request_", "config"),
    [
        ("Hi", {"regex": "a"}),
        ("Hi", {"choices": ["a"]}),
        ("Hi", {"grammar": 'root ::= "a"'}),
        ("Hi", {"thinking_token_budget": 1}),
        ("Hi", {"max_tokens": 0}),
        ("Hi", {"num_beams": 2}),
        (InferRequest(prompt="Hi"), {"json_schema": Verdict}),
        (InferRequest(prompt="Hi", adapter="a"), {}),
    ],
    ids=repr,
)
def test_what_the_protocol_lacks_is_refused(hosted, connect, request_, config):
    with pytest.raises(UnsupportedError):
        connect().submit(request_, config)


def test_calls_stream_name_first_and_can_be_sent_back(hosted, connect):
    engine = connect()
    replying(hosted, [call(), call("wait", "")], finish="stop")
    choice, chunks = one(engine, asking()).choices[0], list(engine.submit(asking()))
    expected = [("walk", MILES), ("wait", "{}")]
    assert [(each.function.name, each.function.arguments) for each in choice.message.tool_calls] == expected
    streamed = [call for each in chunks for call in each.choices[0].delta.tool_calls or ()]
    assert [(each.index, each.function.name, each.function.arguments) for each in streamed] == [
        *[(0, "walk", ""), *((0, None, part) for part in MILES)],
        *[(1, "wait", ""), (1, None, "{}")],
    ]
    assert choice.finish_reason == chunks[-1].choices[0].finish_reason == "tool_calls"
    assert hosted.bodies(CHAT)[0]["tools"] == asking().tools and "tool_choice" not in hosted.bodies(CHAT)[0]

    own = {"role": "assistant", "tool_calls": [call(arguments={"unit": "miles"})]}
    one(engine, [own, choice.message, {"role": "tool", "content": "done"}])
    assert [message["tool_calls"][0] for message in hosted.bodies(CHAT)[-1]["messages"][:2]] == [call(), call()]


def test_a_cut_call_stays_a_partial_call_and_an_unknown_one_stays_in_the_content(hosted, connect):
    engine = connect()
    replying(hosted, [call(arguments=MILES[:5])], "length")
    for response in (one(engine, asking()), engine.submit(asking()).result()):
        message = response.choices[0].message
        assert (message.tool_calls[0].function.arguments, message.malformed_tool_call) == (MILES[:5], True)
        assert (message.content, response.choices[0].finish_reason) == ("", "length")
    replying(hosted, [call("fly")])
    for response in (one(engine, asking()), engine.submit(asking()).result()):
        message = response.choices[0].message
        assert (message.tool_calls, message.malformed_tool_call) == (None, True)
        assert MILES in message.content and response.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("calls", [[], [call("wait")], [call(arguments='{"unit": 3}')]], ids=["none", "other", "bad"])
def test_a_forced_call_that_does_not_come_fails(hosted, connect, calls):
    replying(hosted, calls, "stop")
    with pytest.raises(EngineError, match="did not enforce tool_choice"):
        connect().submit(asking(tool_choice="walk")).result()
    assert hosted.bodies(CHAT)[0]["tool_choice"] == {"type": "function", "function": {"name": "walk"}}


def test_ollama_gets_no_tool_choice(hosted, connect):
    engine = connect(server="ollama")
    one(engine, asking(tool_choice="none"))
    assert "tools" not in hosted.bodies(CHAT)[0]
    with pytest.raises(UnsupportedError, match="tool_choice"):
        engine.submit(asking(tool_choice="required"))


def test_reasoning_has_one_name_and_escapes_the_schema(hosted, connect):
    hosted.routes[CHAT] = lambda _: iter([chunk(reasoning="h"), chunk(reasoning="m"), chunk("stop", content="7")])
    message = connect().submit("Hi", {"json_schema": {"type": "integer"}}).result().choices[0].message
    assert (message.reasoning_content, message.parsed) == ("hm", 7)
    assert "split_reasoning" in connect().submit("Hi", {"split_reasoning": False}).result().inexact


def test_split_reasoning_keeps_stops_out_of_the_thinking(connect):
    message = one(connect(), "<think>a;b</think>7;x", stop=";", split_reasoning=True).choices[0].message
    assert (message.reasoning_content, message.content) == ("a;b", "7")
