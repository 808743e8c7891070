import json

import jsonschema
import pytest
import tiny
from checks import bits, one
from schemas import DIGIT, record
from scripted import ScriptedEngine

from framework import InferRequest, InvalidRequestError, UnsupportedError, hookimpl, load_engine
from framework.backend import ToolFormat, WrittenCall
from framework.pipeline.output.deltas import merge_delta
from framework.plugins import discovery

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} in <tool_call>;{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{% for name, value in call.function.arguments.items() %}"
    "{{ name }}={{ value }}{% endfor %}{% endfor %}</s>{% endfor %}assistant:{{ tail }}"
)
TIMER = {"name": "set_timer", "parameters": {"$defs": {"d": DIGIT}, **record(minutes={"$ref": "#/$defs/d"})}}
TOOLS = [{"type": "function", "function": TIMER}, {"name": "ping"}]
CALL = '<tool_call>\n{"name": "set_timer", "arguments": {"minutes": 12}}\n</tool_call>'
HI = [{"role": "user", "content": "Hi"}]


def asking(tail="", **fields):
    return InferRequest(HI, chat_template_kwargs={"tail": tail}, **fields)


def streamed(engine, request, **config):
    """The response, once its stream is seen to join to it."""
    handle, joined = engine.submit(request, config), {}
    for chunk in handle:
        merge_delta(joined, chunk.choices[0].delta.model_dump(exclude_none=True))
    for index, call in enumerate(joined.get("tool_calls", [])):
        assert call.pop("index") == index
    choice = handle.result().choices[0]
    assert (
        joined == choice.message.model_dump(exclude_none=True)
        and chunk.choices[0].finish_reason == choice.finish_reason
    )
    return choice


def test_a_call_cut_at_any_token_is_never_whole():
    engine = ScriptedEngine(CALL, chat_template=TEMPLATE)
    for length in range(1, len(engine.script) - len("\n</tool_call>") - 1):
        choice = streamed(engine, asking(tools=TOOLS), max_tokens=length)
        written, message = engine.detokenize(engine.script[:length]), choice.message
        assert choice.finish_reason == "length" and bool(message.malformed_tool_call) == ("<tool_call>" in written)
        if '"set_timer"' in written:
            (call,) = message.tool_calls
            assert message.content == "" and '{"minutes": 12'.startswith(call.function.arguments)
        else:
            assert (message.content, message.tool_calls) == (written, None)
    choice = streamed(engine, asking(tools=TOOLS))
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "")
    assert (call.type, call.function.name, call["function"]["arguments"]) == (
        "function",
        "set_timer",
        '{"minutes": 12}',
    )
    assert streamed(engine, asking(tools=TOOLS, tool_choice="none")).message.content == CALL


def test_a_returned_call_goes_back_into_the_template():
    engine = ScriptedEngine(CALL, chat_template=TEMPLATE)
    message = one(engine, asking(tools=TOOLS)).choices[0].message
    as_dict = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "set_timer", "arguments": {"minutes": 12}}}],
    }
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
    prompts = [engine.tokenize(InferRequest([*HI, each, result], tools=TOOLS)) for each in (message, as_dict)]
    assert prompts[0] == prompts[1] and "minutes=12" in engine.detokenize(prompts[0])


def test_a_function_describes_itself():
    def set_timer(minutes: int):
        """Starts a timer.

        Args:
            minutes: How long it runs.
        """

    (tool,) = InferRequest(HI, tools=[set_timer]).tools
    assert tool["function"]["parameters"]["properties"]["minutes"]["type"] == "integer"


def test_tools_are_never_ignored():
    with pytest.raises(InvalidRequestError, match="the chat template ignores tools"):
        one(ScriptedEngine(CALL), InferRequest(HI, tools=TOOLS))
    unknown = TEMPLATE.replace("<tool_call>", "XML")
    assert one(ScriptedEngine(CALL, chat_template=unknown), asking(tools=TOOLS)).inexact == ["tools"]
    assert one(ScriptedEngine(CALL, chat_template=unknown, tool_format="hermes"), asking(tools=TOOLS)).inexact == []
    with pytest.raises(UnsupportedError, match="cannot do tool_choice"):
        one(ScriptedEngine(CALL, chat_template=TEMPLATE), asking(tools=TOOLS, tool_choice="required"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": "pong"}, "did you mean 'ping'"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS * 2}, "two tools are named"),
        ({"tools": [{"function": {}}]}, "has a name"),
    ],
)
def test_bad_tools(fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        InferRequest(HI, **fields)


@pytest.fixture(scope="module", params=["plain marks", "added marks", "special marks"])
def marked(request, tmp_path_factory):
    tokenizer = tiny.byte_tokenizer(template=TEMPLATE)
    if request.param != "plain marks":
        marks = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<think>", "</think>"]
        tokenizer.add_tokens(marks, special_tokens=request.param == "special marks")
    return tiny.save(tmp_path_factory.mktemp("marked"), tiny.random_model(vocab_size=len(tokenizer)), tokenizer)


@pytest.mark.parametrize("tool_format", ["hermes", "llama3", "mistral", "mistral-v11"])
def test_a_required_call_is_enforced(marked, tool_format):
    config = {"seed": 0, "n": 12, "temperature": 5, "split_reasoning": False}
    with load_engine(marked, tool_format=tool_format) as engine:
        required = one(engine, asking(tools=TOOLS, tool_choice="required"), **config)
        assert bits(one(engine, asking(tools=TOOLS, tool_choice="required"), **config)) == bits(required)
        single = one(engine, asking(tools=TOOLS, tool_choice="required", parallel_tool_calls=False), **config)
        named = one(engine, asking(tools=TOOLS, tool_choice="set_timer"), **config)
    calls = [call for choice in required.choices for call in choice.message.tool_calls]
    assert {call.function.name for call in calls} == {"set_timer", "ping"} and len({call.id for call in calls}) == len(
        calls
    )
    assert {(each.finish_reason, each.message.content, len(each.message.tool_calls)) for each in single.choices} == {
        ("tool_calls", "", 1)
    }
    assert (len(calls) > 12) == (tool_format != "llama3")
    for choice in named.choices:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), TIMER["parameters"])


@pytest.mark.parametrize("call_id", ["", "[CALL_ID]a1B2c3D4e"])
def test_a_forced_mistral_call_may_have_an_id(marked, call_id):
    with load_engine(marked, tool_format="mistral-v11") as engine:
        wish = [*engine.tokenize(f"[TOOL_CALLS]ping{call_id}[ARGS]{{}}"), tiny.EOS]

        def wishing(output, logits):
            logits[wish[min(len(output), len(wish) - 1)]] = 50

        request = asking(tools=TOOLS, tool_choice="required")
        (choice,) = one(engine, request, logits_processors=[wishing], temperature=0).choices
    assert choice.token_ids == wish and [call.function.name for call in choice.message.tool_calls] == ["ping"]


def test_with_a_schema_it_calls_or_answers(marked):
    with load_engine(marked) as engine:
        request = asking(tools=TOOLS, parallel_tool_calls=False)
        choices = one(
            engine, request, json_schema={"const": 7}, seed=0, n=16, temperature=5, split_reasoning=False
        ).choices
    assert {(each.finish_reason, each.message.parsed) for each in choices} == {("stop", 7), ("tool_calls", None)}


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_ends_the_thinking_and_the_schema_follows(marked, backend, budget):
    with load_engine(marked, backend) as engine:
        for seed in range(4):
            config = {"thinking_token_budget": budget, "seed": seed, "logprobs": seed % 2 == 1}
            choice = streamed(engine, asking("<think>\n"), json_schema=record(a=DIGIT), **config)
            assert choice.finish_reason == "stop" and choice.message.parsed["a"] in range(10)
            assert bool(choice.message.reasoning_content) == bool(budget)

            free = one(engine, asking("<think>"), max_tokens=30, ignore_eos=True, **config).choices[0]
            assert engine.detokenize(free.token_ids[budget:]).startswith("\n</think>\n\n") and free.message.content


def test_a_budget_that_could_not_write_its_tag_is_refused(engine):
    config = {"thinking_token_budget": 2, "stop_token_ids": engine.tokenize("k"), "max_tokens": 25, "seed": 0}
    with pytest.raises(InvalidRequestError, match="min_tokens rules out"):
        one(engine, InferRequest(prompt="<think>"), min_tokens=20, **config)
    assert one(engine, InferRequest(prompt="<think>"), min_tokens=2, **config).choices[0].finish_reason == "stop"


def test_a_model_may_start_thinking_before_a_constraint(marked):
    with load_engine(marked) as engine:
        choices = one(engine, asking(), choices=["no"], thinking_token_budget=3, seed=0, n=16, temperature=5).choices
        closed = one(
            engine, asking("<think></think>\n\n"), choices=["no"], thinking_token_budget=3, n=16, temperature=5
        )
    assert {(each.message.content, bool(each.message.reasoning_content)) for each in choices} == {
        ("no", True),
        ("no", False),
    }
    assert {each.message.reasoning_content for each in closed.choices} == {None}


@pytest.mark.parametrize("thought", ["<think>\nso: 1. ok\n</think>\n\n", "<think>a</think>\n\n", ""])
def test_a_loose_constraint_neither_takes_the_thinking_for_its_answer_nor_ends_in_it(marked, thought):
    with load_engine(marked) as engine:
        wish = engine.tokenize(thought + "\nIt is 2.")

        def wishing(output, logits):
            logits[tiny.EOS] = 50
            logits[wish[min(len(output), len(wish) - 1)]] = 40

        config = {"regex": r"[^.]{1,30}\.", "split_reasoning": True, "logits_processors": [wishing], "temperature": 0}
        choice = streamed(engine, asking(), **config)
    assert (choice.message.content, bool(choice.message.reasoning_content)) == ("\nIt is 2.", bool(thought))


def test_a_thought_that_the_prompt_began_goes_on():
    engine, begun = ScriptedEngine(" more; 9\n</think>\n\n42"), {"role": "assistant", "content": "<think>\nLet me"}
    continued = one(engine, InferRequest([*HI, begun], continue_final_message=True), stop=";")
    raw = one(engine, InferRequest(prompt="Q<think>\nOkay, let me see about that,"), split_reasoning=True, stop=";")
    assert [(each.choices[0].message.reasoning_content, each.text) for each in (continued, raw)] == [
        (" more; 9", "42")
    ] * 2
    assert one(engine, "What is <think> for?", stop=";").text == " more"


def test_an_empty_list_of_calls_is_none():
    assert InferRequest([{"role": "assistant", "content": "a", "tool_calls": []}]).messages == [
        {"role": "assistant", "content": "a"}
    ]


def test_unfinished_thinking_is_never_the_answer_and_raw_text_stays_whole():
    engine = ScriptedEngine("<think>maybe 9</think>9")
    choice = streamed(engine, "Hi", max_tokens=len("<think>maybe 9"))
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("maybe 9", "", "length")
    raw = InferRequest(prompt="Hi")
    assert one(engine, raw).text == one(engine, "Hi", split_reasoning=False).text == "<think>maybe 9</think>9"
    assert one(engine, raw, split_reasoning=True).text == "9"
    assert one(engine, "Hi", stop="<").usage.completion_tokens == 1


def test_a_plugin_adds_a_format(monkeypatch):
    class Shout(ToolFormat):
        name, openers = "shout", ("CALL ",)

        def suits(self, chat_template):
            return "CALL" in chat_template

        def find_calls(self, text):
            yield WrittenCall(0, len(text), text.removeprefix("CALL "), {})

        def grammar(self, tools, parallel, embed):
            return f"{embed('CALL ')} ({' | '.join(map(embed, tools))})"

    class Point:
        name, load = "shout", lambda self: self
        register_tool_formats = hookimpl(lambda self, register: register(Shout()))

    monkeypatch.setattr(discovery, "installed_plugins", lambda: discovery.Plugins([Point()]))
    engine = ScriptedEngine("Now. CALL ping", chat_template=TEMPLATE.replace("<tool_call>", "CALL"))
    message = one(engine, asking(tools=TOOLS)).choices[0].message
    assert (message.content, message.tool_calls[0].function.name) == ("Now.", "ping")
