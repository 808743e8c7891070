"""Constraints, tools and thinking, through the server."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from scripted import ScriptedEngine

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} in <tool_call>;{% endfor %}"
    "{% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %};{% endfor %}"
)
TIMER = {"type": "function", "function": {"name": "timer", "parameters": {"type": "object"}}}
CALL = '<think>hm</think><tool_call>\n{"name": "timer", "arguments": {"minutes": 12}}\n</tool_call>'


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


def _client(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0)


def test_the_official_client_parses_a_structured_answer(served):
    reply = _client(served).chat.completions.parse(model="tiny", messages=HI, response_format=Verdict, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": '\\{"a": 7\\}'},
        {"choices": ['{"a": 7}']},
        {"grammar": 'start: "{\\"a\\": 7}"'},
        {"json_schema": SCHEMA},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
        {"guided_json": SCHEMA},
        {"response_format": {"type": "json_object", "value": SCHEMA}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_spelling_of_a_constraint_holds(served, fields):
    assert json.loads(served.post(CHAT, messages=HI, **fields)["choices"][0]["message"]["content"]) == {"a": 7}


def test_sglangs_and_tgis_constraints_hold(served):
    for sampling in ({"json_schema": json.dumps(SCHEMA)}, {"ebnf": 'root ::= "{\\"a\\": 7}"'}):
        assert json.loads(served.post("/generate", text="a", sampling_params=sampling)["text"]) == {"a": 7}
    for grammar in ({"type": "json", "value": SCHEMA}, {"type": "json_schema", "value": {"schema": SCHEMA}}):
        assert json.loads(served.post("/generate", inputs="a", parameters={"grammar": grammar})["generated_text"]) == {
            "a": 7
        }
    assert served.refusal(CHAT, messages=HI, regex="([").startswith("regex")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_and_its_thinking_reach_the_official_client_and_come_back(serve, stream):
    served = serve(engine := ScriptedEngine(CALL, chat_template=TEMPLATE))
    chats, asked = _client(served).chat.completions, {"model": "script", "tools": [TIMER]}
    if stream:
        with chats.stream(messages=HI, **asked) as chunks:
            (choice,) = chunks.get_final_completion().choices
    else:
        (choice,) = chats.create(messages=HI, **asked).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "hm")
    assert (call.function.name, json.loads(call.function.arguments)) == ("timer", {"minutes": 12})
    chats.create(messages=[*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "set"}], **asked)
    assert engine.generations[-1].request.prompt_text.endswith(f"Hi;{CALL.partition('</think>')[2]};set;")


def test_tool_calls_fit_the_description_and_stream_name_first(serve, fits_openai):
    served = serve(ScriptedEngine(CALL, chat_template=TEMPLATE))
    fits_openai("CreateChatCompletionResponse", served.post(CHAT, messages=HI, tools=[TIMER]))
    events = served.events(CHAT, messages=HI, tools=[TIMER], stream=True)[:-1]
    with_calls = [event for event in events if "tool_calls" in event["choices"][0]["delta"]]
    for event in (*with_calls[:2], events[-1]):
        fits_openai("CreateChatCompletionStreamResponse", event)
    first, *rest = (event["choices"][0]["delta"]["tool_calls"][0]["function"] for event in with_calls)
    assert first == {"name": "timer", "arguments": ""} and len(rest) > 1
    assert json.loads("".join(function["arguments"] for function in rest)) == {"minutes": 12}


def test_thinking_after_a_raw_prompt_is_kept_apart_on_request(serve):
    served = serve(ScriptedEngine("<think>hm</think>7", chat_template=TEMPLATE))
    (choice,) = served.post("/v1/completions", prompt="a", split_reasoning=True)["choices"]
    assert (choice["reasoning_content"], choice["text"]) == ("hm", "7")


def test_a_schema_cannot_refer_to_a_file(served, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    schema = {"anyOf": [{"$ref": file.as_uri()}]}
    assert "$ref must" in served.refusal(CHAT, messages=HI, json_schema=schema)
    assert "$ref must" in served.refusal(CHAT, messages=HI, tools=[{"name": "f", "parameters": schema}])
    assert "$ref must" in served.refusal("/generate", text="a", sampling_params={"json_schema": json.dumps(schema)})
    grammar = {"type": "json", "value": schema}
    assert "$ref must" in served.refusal("/generate", 422, inputs="a", parameters={"grammar": grammar})
