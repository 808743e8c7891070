"""Agents' own clients run a tool loop against the server, on each of the three chat APIs."""

import asyncio
import contextlib
import json

import anthropic
import openai
import pytest
from scripted import ScriptedEngine

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} in <tool_call>;{% endfor %}"
    "{% for message in messages %}{{ message.role }}:{{ message.reasoning_content or '' }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %};{% endfor %}"
)
CALL = '<think>hm</think><tool_call>\n{"name": "timer", "arguments": {"minutes": 12}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
ASK = [{"role": "user", "content": "Eggs"}]
SECOND_PROMPT = f"timer in <tool_call>;user:Eggs;assistant:hm{CALL.partition('</think>')[2]};tool:rings in 12;"

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Assistant(ScriptedEngine):
    """Calls the timer, and answers once it has the result."""

    def start(self, generations):
        has_result = generations[0].request.source.messages[-1]["role"] == "tool"
        self.script = [*self.tokenize("Done." if has_result else CALL), self.model_text.tokenizer.eos_token_id]
        super().start(generations)


def timer(minutes: int) -> str:
    """Sets a timer."""
    return f"rings in {minutes}"


@pytest.fixture(scope="module")
def agent_server(server_class):
    with contextlib.closing(server_class(Assistant(chat_template=TEMPLATE), api_key="sesame")) as served:
        yield served


@pytest.fixture
def url(agent_server, monkeypatch):
    """Every loop must end in the same second prompt."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agent_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    agent_server.engine.generations.clear()
    yield agent_server.url
    _, second = agent_server.engine.generations
    assert second.request.prompt_text == SECOND_PROMPT


def test_openais_chat_client(url, stream):
    chats = openai.OpenAI(max_retries=0).chat.completions

    def ask(messages):
        asked = {"model": "script", "messages": messages}
        asked["tools"] = [{"type": "function", "function": {"name": "timer", "parameters": SCHEMA}}]
        if not stream:
            return chats.create(**asked).choices[0].message
        with chats.stream(**asked) as events:
            return events.get_final_completion().choices[0].message

    (call,) = (first := ask(ASK)).tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": timer(**json.loads(call.function.arguments))}
    assert ask([*ASK, first, result]).content == "Done."


@pytest.mark.parametrize("history", ["items", "previous_response_id", "references"])
def test_openais_responses_client(url, stream, history):
    responses = openai.OpenAI(max_retries=0).responses

    def ask(items, **more):
        asked = {"model": "script", "tools": [{"type": "function", "name": "timer", "parameters": SCHEMA}], **more}
        if not stream:
            return responses.create(input=items, **asked)
        with responses.stream(input=items, **asked) as events:
            return events.get_final_response()

    thought, call = (first := ask(ASK)).output
    assert thought.content[0].text == "hm"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": timer(**json.loads(call.arguments))}
    if history == "previous_response_id":
        second = ask([result], previous_response_id=first.id)
    else:
        said = first.output if history == "items" else [{"type": "item_reference", "id": i.id} for i in first.output]
        second = ask([*ASK, *said, result])
    assert second.output_text == responses.retrieve(second.id).output_text == "Done."


def test_anthropics_client(url, stream):
    client = anthropic.Anthropic(base_url=url, api_key="sesame", max_retries=0)
    common = {"model": "script", "tools": [{"name": "timer", "input_schema": SCHEMA}]}

    def ask(messages):
        if not stream:
            return client.messages.create(messages=messages, max_tokens=200, **common)
        with client.messages.stream(messages=messages, max_tokens=200, **common) as events:
            return events.get_final_message()

    thought, call = (first := ask(ASK)).content
    assert (thought.thinking, first.stop_reason) == ("hm", "tool_use")
    assert client.messages.count_tokens(messages=ASK, **common).input_tokens == first.usage.input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": timer(**call.input)}
    second = ask([*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert (second.content[0].text, second.stop_reason) == ("Done.", "end_turn")


def test_pydantic_ais_default_agent(url, stream):
    agent = pytest.importorskip("pydantic_ai").Agent("openai:script", tools=[timer])

    async def run():
        if not stream:
            return (await agent.run("Eggs")).output
        async with agent.run_stream("Eggs") as result:
            return await result.get_output()

    assert asyncio.run(run()) == "Done."


def test_openais_agents_sdk(url, stream):
    agents = pytest.importorskip("agents")
    agents.set_trace_processors([])
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(max_retries=0) as client:
            model = agents.OpenAIResponsesModel("script", client)
            agent = agents.Agent(name="cook", model=model, tools=[agents.function_tool(timer)])
            if not stream:
                return (await agents.Runner.run(agent, "Eggs")).final_output
            result = agents.Runner.run_streamed(agent, "Eggs")
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert asyncio.run(run()) == "Done."
