"""OpenAI's reasoning models and their Responses API, and Anthropic's Messages API."""

import json

import pytest
from checks import one
from mock_hosted import ARGUMENTS, MockAnthropic, MockReasoningOpenAI
from mock_openai import CHAT
from steering_cases import TOOLS, Verdict, asking

from framework import AccessError, EngineError, InferRequest, InvalidRequestError, UnsupportedError, load_engine
from framework_remote.options import AnthropicOptions

pytest.importorskip("openai")
pytest.importorskip("anthropic")

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PNG = b"\x89PNG\r\n\x1a\n and so on"
HI = [{"role": "user", "content": "Hi"}]
KEY = "sk-made-up-for-this-test"


@pytest.fixture
def hosted(keep):
    return keep(MockReasoningOpenAI())


@pytest.fixture
def claude(keep):
    return keep(MockAnthropic())


@pytest.fixture(params=["responses", "anthropic"])
def api(request, connect):
    """An engine, its server, and the route."""
    if request.param == "responses":
        return connect(api="responses", max_retries=1), request.getfixturevalue("hosted"), RESPONSES
    server = request.getfixturevalue("claude")
    return connect(backend="anthropic", base_url=server.url, max_retries=1), server, MESSAGES


def both_ways(engine, request, **config):
    return [one(engine, request, **config), engine.submit(request, config).result()]


def test_text_usage_and_limits(api):
    for response in both_ways(api[0], "one two three", max_tokens=2):
        assert (response.text, response.choices[0].finish_reason, response.model) == ("one two", "length", "echo-2026")
        usage = response.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (
            7,
            2,
            2,
        )
        assert usage.prompt_tokens_details.cached_tokens > 0 and response.inexact == []


@pytest.mark.parametrize(("stop", "text"), [("o t", "one tw"), ("\n", "one two three")])
def test_stops(api, stop, text):
    for response in both_ways(api[0], "one two three\nfour", stop=stop):
        assert (response.text, response.choices[0].stop_reason) == (text, stop)


def test_a_tool_loop_carries_the_reasoning_from_turn_to_turn(api):
    engine, server, route = api
    for response in both_ways(engine, asking(reasoning_effort="high")):
        message = response.choices[0].message
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("wait", ARGUMENTS),
            ("walk", ARGUMENTS),
        ]
        assert (
            message.reasoning_content.split() == ["Let", "me", "see."]
            and response.choices[0].finish_reason == "tool_calls"
        )
        results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
        history = [*HI, json.loads(message.model_dump_json(exclude_none=True)), *results]
        assert one(engine, InferRequest(history, tools=TOOLS, reasoning_effort="high")).text == "done"
        body = server.bodies(route)[-1]
        if route == RESPONSES:
            kinds = ["message", "reasoning", *["function_call"] * 2, *["function_call_output"] * 2]
            assert [item["type"] for item in body["input"]] == kinds
            assert (body["reasoning"], body["store"], body["tools"][0]["strict"]) == ({"effort": "high"}, False, False)
        else:
            signed = {"type": "thinking", "thinking": "Let me see.", "signature": "signed"}
            assert body["messages"][1]["content"][:2] == [signed, {"type": "redacted_thinking", "data": "sealed"}]
            assert (body["thinking"]["type"], body["output_config"]) == ("adaptive", {"effort": "high"})


def test_calls_stream_name_first(api):
    deltas = [call for chunk in api[0].submit(asking()) for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(each.index, each.function.name) for each in deltas] == [
        *[(0, "wait"), (0, None), (0, None)],
        *[(1, "walk"), (1, None), (1, None)],
    ]


def test_another_providers_history_images_and_a_system_prompt(api):
    calls = [
        {"id": "functions.walk:0", "function": {"name": "walk", "arguments": {}}},
        {"function": {"name": "wait", "arguments": '{"un'}},
    ]
    history = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": calls},
        *({"role": "tool", "content": text} for text in ("far", "long")),
        {"role": "user", "content": "And this?"},
    ]
    assert one(api[0], InferRequest(history, images=[PNG])).text == "And this?"
    assert all(word in json.dumps(api[1].bodies(api[2])) for word in ("Be brief.", "far", "long", "image/png"))


def test_a_schema_is_sent_and_checked_whole(api):
    assert one(api[0], '{"sure": true, "stars": 2}', json_schema=Verdict).parsed == Verdict(sure=True, stars=2)
    assert "json_schema" in json.dumps(api[1].bodies(api[2]))
    with pytest.raises(EngineError, match="maximum"):
        api[0].submit('{"sure": true, "stars": 9}', {"json_schema": Verdict}).result()


def test_a_strict_or_forced_call_is_checked(api):
    strict = InferRequest(HI, tools=[{**TOOLS[0], "strict": True}])
    for request, option in ((strict, "strict"), (InferRequest(HI, tools=TOOLS[:1], tool_choice="wait"), "tool_choice")):
        with pytest.raises(EngineError, match=f"did not enforce {option}"):
            api[0].submit(request).result()
    assert api[1].bodies(api[2])[0]["tools"][0]["strict"] is True


def test_a_refused_temperature_is_flagged_and_sent_once(api):
    engine, server, route = api
    assert [one(engine, "Hi", temperature=0).inexact for _ in range(2)] == [["temperature"]] * 2
    assert ["temperature" in body for body in server.bodies(route)] == [True, False, False]


@pytest.mark.parametrize(
    ("request_", "config"),
    [
        ({"prompt": "Once"}, {}),
        ("Hi", {"logit_bias": {1: 1}}),
        ("Hi", {"regex": "a"}),
        (InferRequest(HI, chat_template_kwargs={"a": 1}), {}),
        (InferRequest(HI, continue_final_message=True), {}),
    ],
    ids=repr,
)
def test_refused_before_any_work(api, request_, config):
    with pytest.raises(UnsupportedError):
        api[0].submit(request_, config)


@pytest.mark.parametrize(
    ("events", "kind", "count"),
    [
        ([{"type": "error", "error": {"type": "overloaded_error", "message": "gone"}}], EngineError, 2),
        ([{"type": "error", "error": {"type": "billing_error", "message": "gone"}}], AccessError, 1),
        ([{"type": "error", "code": "server_error", "message": "gone"}], EngineError, 2),
        (
            [{"type": "response.failed", "response": {"error": {"code": "invalid_prompt", "message": "gone"}}}],
            InvalidRequestError,
            1,
        ),
    ],
)
def test_an_error_inside_a_stream(api, events, kind, count):
    engine, server, route = api
    server.routes[route] = lambda _: iter(events)
    with pytest.raises(kind, match="gone"):
        engine.submit("Hi").result()
    assert len(server.bodies(route)) == count


def test_a_stream_that_ends_early_is_no_answer(api):
    engine, server, route = api
    whole = getattr(server, "route" + route.replace("/", "_"))
    server.routes[route] = lambda body: iter(list(whole(body))[:-2])
    with pytest.raises(EngineError, match="ended before"):
        engine.submit("one two").result()


def test_lm_evals_settings_reach_a_reasoning_model(hosted, connect):
    engine, config = connect(generation_config="neutral"), {"temperature": 0, "stop": "o t", "max_tokens": 9}
    for response in engine.infer(["one two three"] * 4, config, use_tqdm=False):
        assert (response.text, "temperature" in response.inexact) == ("one tw", True)
    sent = len(hosted.bodies(CHAT))
    assert one(engine, InferRequest(HI, reasoning_effort="none"), temperature=0).inexact == []
    assert hosted.bodies(CHAT)[-1]["temperature"] == 0
    one(engine, "Hi", **config)
    assert "temperature" not in hosted.bodies(CHAT)[-1] and len(hosted.bodies(CHAT)) <= sent + 5
    with pytest.raises(InvalidRequestError, match="presence_penalty"):
        engine.submit("Hi", {"presence_penalty": 1}).result()
    with pytest.raises(UnsupportedError, match="temperature"):
        connect(on_inexact="error").submit("Hi", {"temperature": 0}).result()


def test_responses_is_used_where_the_model_needs_it(hosted, connect):
    engine = connect()
    message = [one(engine, asking()) for _ in range(2)][1].choices[0].message
    assert (len(hosted.bodies(CHAT)), len(hosted.bodies(RESPONSES))) == (1, 2)
    assert one(engine, "Hi").text == "Hi" and len(hosted.bodies(CHAT)) == 2
    results = [{"role": "tool", "content": "done"}] * 2
    answer = one(connect(), [*HI, message, *results]).choices[0].message
    assert (answer.content, len(hosted.bodies(CHAT))) == ("done", 2)
    one(engine, [*HI, answer, *HI])
    assert hosted.bodies(RESPONSES)[-1]["input"][2]["phase"] == "final_answer"

    chat = connect(api="chat")
    one(chat, [*HI, answer, *HI])
    assert not {"reasoning_items", "phase"} & hosted.bodies(CHAT)[-1]["messages"][1].keys()
    with pytest.raises(InvalidRequestError, match="v1/responses"):
        chat.submit(asking()).result()
    hosted.has_chat = False
    assert one(connect(), "one two", stop="w").text == "one t"
    with pytest.raises(UnsupportedError, match="needs the Responses API"):
        connect().submit("Hi", {"logit_bias": {1: 1}}).result()


def test_anthropics_key_goes_only_to_the_server_it_belongs_to(keep, claude, monkeypatch):
    other = keep(MockAnthropic())
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    assert AnthropicOptions().key_for("https://api.anthropic.com").get_secret_value() == KEY
    monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.url)
    engine = keep(load_engine("echo", "anthropic"))
    one(engine, "Hi"), one(keep(load_engine("echo", "anthropic", base_url=other.url)), "Hi")
    assert [{seen.headers.get("x-api-key") for seen in each.seen} for each in (claude, other)] == [{KEY}, {None}]
    claude.routes[MESSAGES] = lambda _: {"type": "error", "error": {"type": "permission_error", "message": KEY}}
    with pytest.raises(AccessError, match=r"\[hidden\]"):
        engine.submit("Hi").result()


def test_anthropics_limits_and_ways_of_thinking(claude, connect):
    engine = connect(backend="anthropic", base_url=claude.url, generation_config="neutral")
    one(engine, "Hi"), one(engine, InferRequest(HI, reasoning_effort="none"), max_tokens=99_000)
    assert [(body["max_tokens"], body.get("thinking")) for body in claude.bodies(MESSAGES)] == [
        (64_000, None),
        (64_000, {"type": "disabled"}),
    ]
    assert engine.info.max_model_len == 200_000
    for request, config in [
        ([*HI, {"role": "assistant", "content": "So"}], {}),
        ("Hi", {"seed": 1}),
        ("Hi", {"thinking_token_budget": 9}),
        ("Hi", {"json_schema": {"type": "object", "additionalProperties": {"type": "integer"}}}),
    ]:
        with pytest.raises(UnsupportedError):
            engine.submit(request, config)

    claude.adaptive = False
    older = connect(backend="anthropic", base_url=claude.url)
    assert one(older, InferRequest(HI, reasoning_effort="medium")).inexact == ["reasoning_effort"]
    assert claude.bodies(MESSAGES)[-1]["thinking"] == {"type": "enabled", "budget_tokens": 8192}
    assert one(older, "Hi", temperature=0).inexact == [] and claude.bodies(MESSAGES)[-1]["temperature"] == 0


def test_anthropics_other_endings(claude, connect):
    engine = connect(backend="anthropic", base_url=claude.url)
    for claude.stop_reason in ("refusal", "schema_enforcement_failed"):
        assert one(engine, "Hi").choices[0].finish_reason == "content_filter"
    claude.stop_reason = "pause_turn"
    with pytest.raises(EngineError, match="pause_turn"):
        engine.submit("Hi").result()
