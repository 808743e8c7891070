"""Where providers depart from Chat Completions."""

import pytest
from checks import one
from mock_openai import CHAT, chunk, whole
from mock_server import Reply
from steering_cases import asking

from framework import EngineError, InferRequest, UnsupportedError

HI = {"role": "user", "content": "Hi"}
MILES, DAYS = '{"unit": "miles"}', '{"unit": "days"}'


def part(index, arguments, name=None, call_id=None, **more):
    return chunk(
        tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}, **more}]
    )


@pytest.mark.parametrize(
    "parts",
    [
        [part(0, MILES, "walk", "a", extra_content={"thought_signature": "s"}), part(0, DAYS, "wait", "b")],
        [part(0, MILES, "walk", "", extra_content={"thought_signature": "s"}), part(0, DAYS, "wait", "")],
        [part(0, "", "walk", "a"), part(1, DAYS[:4], "wait", "b"), part(0, MILES, "walk", "a"), part(1, DAYS[4:])],
    ],
    ids=["Gemini", "Gemini with no ids", "interleaved"],
)
def test_parallel_calls_stay_apart_and_in_order(hosted, connect, parts):
    hosted.routes[CHAT] = lambda _: iter([*parts, chunk("stop")])
    chunks = list(handle := connect().submit(asking()))
    message = handle.result().choices[0].message
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("walk", MILES),
        ("wait", DAYS),
    ]
    assert len({call.id for call in message.tool_calls if call.id}) == 2 and not message.malformed_tool_call
    assert ("extra_content" in str(parts)) == ("extra_content" in message.tool_calls[0])
    indices = [call.index for each in chunks for call in each.choices[0].delta.tool_calls or ()]
    assert indices == sorted(indices)


def test_openrouters_reasoning_details_are_joined_once(hosted, connect):
    text = {"type": "reasoning.text", "format": "claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "format": "claude-v1", "index": 0, "data": "x"}
    details = [text | {"text": "h"}, text | {"text": "m"}, text | {"signature": "s"}, sealed]
    hosted.routes[CHAT] = lambda _: iter([*(chunk(reasoning_details=[each]) for each in details), chunk("stop")])
    message = connect().submit("Hi").result().choices[0].message
    assert message.reasoning_details == [text | {"text": "hm", "signature": "s"}, sealed | {"index": 1}]


THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}


@pytest.mark.parametrize(
    "written",
    [
        {"content": "7", "reasoning_content": "hm"},
        {"content": "7", "reasoning": "hm"},
        {"content": [THINKING, {"type": "text", "text": "7"}]},
        {"content": "<think>hm</think>7"},
    ],
    ids=["DeepSeek", "Groq", "Mistral", "tags"],
)
def test_thinking_goes_back_only_as_the_server_wrote_it(hosted, connect, written):
    fields = {name: value for name, value in written.items() if name != "content"}
    hosted.routes[CHAT] = lambda _: whole(written["content"], **fields)
    message = one(engine := connect(), "Hi").choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", "7")
    one(engine, [HI, message, HI])
    expected = {"content": "7"} if "<think>" in written["content"] else written
    assert hosted.bodies(CHAT)[-1]["messages"][1] == {"role": "assistant", **expected}


def test_another_providers_thinking_is_dropped_once_it_is_refused(hosted, connect):
    def groq(body):
        if any("reasoning_content" in each for each in body["messages"]):
            return Reply({"error": {"message": "'messages.1': property 'reasoning_content' is unsupported"}}, 400)
        return whole("7")

    hosted.routes[CHAT], engine = groq, connect()
    history = [HI, {"role": "assistant", "content": "6", "reasoning_content": "hm"}, HI]
    assert [one(engine, history).text for _ in range(2)] == ["7"] * 2 and len(hosted.bodies(CHAT)) == 3


def test_an_error_on_a_choice_fails_the_request(hosted, connect):
    reply = whole("half an ans")
    reply["choices"][0]["error"] = {"code": 502, "message": "the provider went away"}
    hosted.routes[CHAT] = lambda _: reply
    with pytest.raises(EngineError, match="went away"):
        connect(max_retries=0).submit("Hi").result()


@pytest.mark.parametrize(
    ("reply", "option"), [(whole("a", tokens=500), "max_tokens"), (whole("a") | {"inexact": ["top_p"]}, "top_p")]
)
def test_what_only_the_reply_shows_to_be_inexact(hosted, connect, reply, option):
    hosted.routes[CHAT] = lambda _: reply
    assert one(connect(), "Hi", max_tokens=4).inexact == [option]
    with pytest.raises(UnsupportedError, match=option):
        connect(on_inexact="error").submit("Hi", {"max_tokens": 4}).result()


def test_ollama_is_known_by_its_own_route(hosted, connect):
    hosted.routes["/api/version"] = lambda _: {"version": "0.12.0"}
    with pytest.raises(UnsupportedError, match="logit_bias"):
        connect().submit("Hi", {"logit_bias": {1: 1}})


def test_reasoning_effort_is_sent(hosted, connect):
    one(connect(), InferRequest([HI], reasoning_effort="low"))
    assert hosted.bodies(CHAT)[0]["reasoning_effort"] == "low"


def test_a_stop_never_ends_the_thinking(hosted, connect):
    choice = one(connect(), "<think>a;b</think>7;x", stop=";").choices[0]
    assert (choice.message.reasoning_content, choice.message.content, choice.stop_reason) == ("a;b", "7", ";")
    hosted.routes[CHAT] = lambda body: whole("", reasoning="a") if "stop" in body else whole("7;x", reasoning="a;b")
    assert one(connect(), "Hi", stop=";").text == "7"
