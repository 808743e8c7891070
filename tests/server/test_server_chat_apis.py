"""Chat, Responses and Messages are three formats of one reply."""

import json

import pytest
from checks import one, wait_until
from scripted import ScriptedEngine

from framework import DeltaMessage, EngineError, InferRequest, load_engine
from framework.bodies import body_fields
from framework_server.parts import PartStream

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
ASKS = {CHAT: {"messages": HI}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI}}
TEMPLATE = "{% for t in tools or [] %}{{ t.function.name }} <tool_call>{% endfor %}{{ messages }}"
SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": SCHEMA}}],
    RESPONSES: [{"type": "function", "name": "f", "description": "F.", "parameters": SCHEMA}],
    MESSAGES: [{"name": "f", "description": "F.", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
}


def _call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def _text(served, path, **body):
    reply = served.post(path, **body)
    if path == CHAT:
        return reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if path == RESPONSES else reply)["content"][0]["text"]


def _streamed_text(served, path, **body):
    events = served.events(path, **body, stream=True)
    if path == CHAT:
        return "".join(event["choices"][0]["delta"]["content"] for event in events[:-1])
    if path == RESPONSES:
        return "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    return "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")


def test_one_seeded_request_gives_the_same_text_on_all_three(served, native):
    config = {"seed": 5, "temperature": 0.9, "top_k": 40, "ignore_eos": True}
    system = [{"role": "system", "content": "Be brief."}]
    bodies = {
        CHAT: {"messages": system + HI, "max_tokens": 20},
        RESPONSES: {"instructions": "Be brief.", "input": "Hi", "max_output_tokens": 20},
        MESSAGES: {"system": "Be brief.", "messages": HI, "max_tokens": 20},
    }
    texts = {ask(served, path, **body, **config) for path, body in bodies.items() for ask in (_text, _streamed_text)}
    assert texts == {one(native, system + HI, max_tokens=20, **config).text} != {""}


def test_one_agents_history_is_the_same_request_in_all_three():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 7}'}}
    said = {"role": "assistant", "content": "On it.", "reasoning_content": "hm", "tool_calls": [call]}
    result = [{"type": "text", "text": "ok"}]
    thanks = {"role": "user", "content": [{"type": "text", "text": "Thanks"}]}
    chat = {"messages": [said, {"role": "tool", "content": result, "tool_call_id": "c1"}, thanks]}
    items = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "hm"}], "encrypted_content": "x"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it.", "annotations": []}]},
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "ok"}]},
        {"role": "user", "content": [{"type": "input_text", "text": "Thanks"}]},
    ]
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 7}},
    ]
    answered = [{"type": "tool_result", "tool_use_id": "c1", "content": "ok"}, *thanks["content"]]
    bodies = {
        CHAT: chat | {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "low"},
        RESPONSES: {"input": items, "tool_choice": "required", "parallel_tool_calls": False},
        MESSAGES: {"messages": [{"role": "assistant", "content": blocks}, {"role": "user", "content": answered}]},
    }
    bodies[RESPONSES]["reasoning"] = {"effort": "low", "summary": "auto"}
    bodies[MESSAGES] |= {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    bodies[MESSAGES] |= {"output_config": {"effort": "low"}}
    for path, body in bodies.items():
        assert body_fields(path, body | {"tools": TOOLS[path]}) == bodies[CHAT] | {"tools": TOOLS[CHAT]}, path


def test_structured_output_holds_on_all_three(served):
    described = {"type": "json_schema", "schema": SCHEMA}
    assert (
        _text(served, RESPONSES, input="Hi", text={"format": described | {"name": "a", "strict": True}}) == '{"a": 7}'
    )
    assert _text(served, MESSAGES, messages=HI, output_config={"format": described}) == '{"a": 7}'
    outside = {"format": {"type": "json_schema", "schema": {"$ref": "other.json"}}}
    assert "$ref" in served.refusal(RESPONSES, input="Hi", text=outside)
    assert "$ref" in served.refusal(MESSAGES, messages=HI, tools=[{"name": "f", "input_schema": {"$ref": "a.json"}}])


@pytest.mark.parametrize(
    ("script", "more", "kinds", "status"),
    [
        (f"<think>hm</think>Yes.{_call('{}')}{_call('{}')}", {}, "reasoning message function_call function_call", None),
        ("Yes.", {"top_logprobs": 1, "instructions": "Be brief.", "metadata": {"a": "b"}}, "message", None),
        ("", {}, "message", None),
        ("Long answer", {"max_output_tokens": 4}, "message", {"reason": "max_output_tokens"}),
    ],
    ids=["calls", "logprobs", "empty", "cut"],
)
def test_responses_and_their_events_fit_the_description(serve, fits_openai, script, more, kinds, status):
    served = serve(ScriptedEngine(script, chat_template=TEMPLATE))
    asked = {"input": "Hi", "tools": TOOLS[RESPONSES], "seed": 1, **more}
    whole, events = served.post(RESPONSES, **asked), served.events(RESPONSES, **asked, stream=True)
    fits_openai("Response", whole)
    assert ([item["type"] for item in whole["output"]], whole["incomplete_details"]) == (kinds.split(), status)
    for event in {event["type"]: event for event in events}.values():
        fits_openai("ResponseStreamEvent", event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert final["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item | {"id": 0} for item in final["output"]] == [item | {"id": 0} for item in whole["output"]]
    assert (events[-1]["type"], final["usage"]) == (f"response.{whole['status']}", whole["usage"])


def test_messages_say_why_they_stopped_and_continue_a_prefill(serve):
    served = serve(engine := ScriptedEngine("one two three"))
    for more, reason in [
        ({}, "end_turn"),
        ({"max_tokens": 2}, "max_tokens"),
        ({"stop_sequences": ["tw"]}, "stop_sequence"),
    ]:
        whole = served.post(MESSAGES, messages=HI, **more)
        start, *_, end, _ = served.events(MESSAGES, messages=HI, **more, stream=True)
        assert whole["stop_reason"] == end["delta"]["stop_reason"] == reason
        assert start["message"]["usage"]["input_tokens"] == whole["usage"]["input_tokens"] > 0
    assert whole["stop_sequence"] == "tw"
    served.post(MESSAGES, messages=[*HI, {"role": "assistant", "content": "zero"}])
    assert engine.generations[-1].request.prompt_text.endswith("zero")


def test_messages_thinking_keeps_to_its_budget(served):
    asked = {"messages": HI, "max_tokens": 30, "seed": 1, "thinking": {"type": "enabled", "budget_tokens": 3}}
    opened = {"messages": [*HI, {"role": "assistant", "content": "<think>"}], "regex": "done"}
    thought, text = served.post(MESSAGES, **asked | opened)["content"]
    assert (thought["type"], text["text"]) == ("thinking", "done")


def test_a_call_that_is_cut_is_flagged_and_not_offered_for_running(serve):
    served = serve(engine := ScriptedEngine(chat_template=TEMPLATE))
    engine.script = [*engine.tokenize('<tool_call>\n{"name": "f", "arguments": {"a": 7, "b": "x'), 1]
    replies = {path: served.post(path, **ask, tools=TOOLS[path]) for path, ask in ASKS.items()}
    message = replies[CHAT]["choices"][0]["message"]
    assert all(each["malformed_tool_call"] for each in (message, replies[RESPONSES], replies[MESSAGES]))
    assert message["tool_calls"][0]["function"]["arguments"] == replies[RESPONSES]["output"][0]["arguments"]
    assert (replies[RESPONSES]["output"][0]["status"], replies[MESSAGES]["stop_reason"]) == ("incomplete", "end_turn")


def test_parts_survive_a_server_that_interleaves_its_calls():
    def call(index, **function):
        return DeltaMessage(tool_calls=[{"index": index, "function": function}])

    stream = PartStream()
    deltas = [call(0, name="f", arguments='{"a"'), call(1, arguments="{"), call(1, name="g"), call(0, arguments=": 1}")]
    events = [event for delta in [*deltas, call(1, arguments="}")] for event in stream.push(delta)] + [*stream.finish()]
    assert [(part.name, part.text) for part in stream.parts] == [("f", '{"a": 1}'), ("g", "{}")]
    for part in stream.parts:
        assert [event.action for event in events if event.part is part] == ["open", "delta", "delta", "close"]


def test_the_store_keeps_conversations_within_its_bytes(serve):
    served = serve(engine := ScriptedEngine("ok"), max_store_bytes=4000)
    first = served.post(RESPONSES, input="one", instructions="Old.")
    second = served.post(RESPONSES, input="two", previous_response_id=first["id"])
    assert served.http.delete(f"{RESPONSES}/{first['id']}").json()["deleted"]
    served.post(RESPONSES, input="three", previous_response_id=second["id"])
    said = [message["content"] for message in engine.generations[-1].request.source.messages]
    assert said == ["one", "ok", "two", "ok", "three"]
    unstored = served.post(RESPONSES, input="a", store=False)
    too_large = served.post(RESPONSES, input="a", metadata={"a": "b" * 4000})
    assert (second["store"], unstored["store"], too_large["store"]) == (True, False, False)
    for _ in range(4):
        served.post(RESPONSES, input="a")
    assert 0 < served.app.state.service.store.size <= 4000
    for gone in (first, second, unstored, too_large):
        assert "no previous response" in served.refusal(RESPONSES, 404, input="a", previous_response_id=gone["id"])


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "'custom'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "'web_search'"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "'file_search'"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "'computer_call'"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"n": 2}, "no place for n"),
        (RESPONSES, {"best_of": 200}, "--max-n"),
        (RESPONSES, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "'document'"),
        (MESSAGES, {"temprature": 1}, "did you mean 'temperature'"),
        (MESSAGES, {"logprobs": True}, "no place for logprobs"),
        (MESSAGES, {"extra_body": {"a": 1}}, "extra_body"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(served, path, fields, cause):
    assert cause in served.refusal(path, **ASKS[path] | fields)


def test_fields_that_cannot_change_the_answer_pass(served):
    asked = {"max_tokens": 4, "seed": 1}
    message = HI[0] | {"id": 7, "provider_specific_fields": {"a": 1}, "cache_control": {}, "unheard_of": None}
    more = {"store": True, "priority": 3, "user": "a", "chat_template_kwargs": {"enable_thinking": False}}
    assert _text(served, CHAT, messages=[message], **asked, **more) == _text(served, CHAT, messages=HI, **asked)


def test_errors_have_each_apis_shape(serve, fits_openai):
    served = serve(engine := ScriptedEngine([70]), api_key="sesame")
    assert served.http.post(MESSAGES, json={}).json()["error"]["type"] == "authentication_error"
    served.http.headers["x-api-key"] = "sesame"
    assert served.http.post(MESSAGES, json={"messages": HI, "model": "other"}).json()["type"] == "error"
    for path in (RESPONSES, MESSAGES):
        with served.http.stream("POST", path, json=ASKS[path] | {"stream": True}) as reply:
            lines = reply.iter_lines()
            next(lines)
            wait_until(lambda: engine.generations)
            engine.generations.pop().fail(EngineError("the logits were NaN"))
            *_, name, data = filter(None, lines)
        assert (name, json.loads(data[6:])["error"]["message"]) == ("event: error", "the logits were NaN")
        if path == RESPONSES:
            fits_openai("ResponseStreamEvent", json.loads(data[6:]))


def test_an_assistants_parts_refusals_and_prefills_reach_the_next_turn(serve):
    engine = ScriptedEngine("ok", chat_template=TEMPLATE)
    server, parts = serve(engine), [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]

    def said(path, **body):
        server.post(path, **body)
        return [message["content"] for message in engine.generations[-1].request.source.messages[1:-1]]

    for path, name in ((CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")):
        assert said(path, **{name: [*HI, {"role": "assistant", "content": parts}, *HI]}) == ["One.\nTwo."]
    for refusal in ({"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}):
        assert said(CHAT, messages=[*HI, {"role": "assistant", **refusal}, *HI]) == ["No."]
    first = server.post(RESPONSES, input=[*HI, {"role": "assistant", "content": "So, "}], continue_final_message=True)
    assert said(RESPONSES, input="And?", previous_response_id=first["id"]) == ["So, ok"]


@pytest.mark.parametrize(("backend", "options"), [("anthropic", {}), ("openai", {"api": "responses"})])
def test_our_backends_lose_no_flag_on_the_new_apis(serve, backend, options):
    server = serve(ScriptedEngine('<think>Hm</think><tool_call>{"name": "other"}</tool_call>', chat_template=TEMPLATE))
    with load_engine("script", backend, base_url=f"{server.url}/v1", api_key="none", **options) as engine:
        response = one(engine, InferRequest(HI, tools=TOOLS[CHAT]), max_tokens=99, split_reasoning=False)
    assert response.choices[0].message.malformed_tool_call and response.inexact == ["split_reasoning"]
