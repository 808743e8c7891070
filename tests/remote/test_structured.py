"""Constraints, forced calls, thinking and adapters on servers that take ids."""

import json
import threading

import pytest
import tiny
from checks import one, token_ids, wait_until
from mock_sglang import MockSGLang
from mock_tgi import MockTGI
from steering_cases import CASES, TOOLS, TOOLS_TEMPLATE, Verdict, asking

from framework import (
    BatchError,
    EngineError,
    InferRequest,
    InvalidRequestError,
    LoadError,
    UnsupportedError,
    load_engine,
)

THINKING_TEMPLATE = "{{ messages[-1].content }}{# </think> #}:{% if opened %}<think>{% endif %}"


@pytest.fixture
def server(folder, keep):
    return keep(MockSGLang(folder))


@pytest.fixture
def engine(folder, keep, server):
    return keep(load_engine(folder, "sglang", base_url=server.url, chat_template=TOOLS_TEMPLATE))


@pytest.fixture
def thinker(folder, keep, server):
    """Returns an engine whose model would like to write a text."""
    engine = keep(load_engine(folder, "sglang", base_url=server.url, chat_template=THINKING_TEMPLATE))

    def wishing(text):
        server.script = [*engine.tokenize(text), tiny.EOS]
        return engine

    return wishing


@pytest.mark.parametrize("case", CASES)
def test_sglang_keeps_a_constraint(engine, case):
    CASES[case](engine, seed=1)


@pytest.mark.parametrize("case", CASES)
def test_tgi_keeps_a_constraint_or_refuses_it(folder, keep, case):
    engine = keep(load_engine(folder, "tgi", base_url=keep(MockTGI(folder)).url, chat_template=TOOLS_TEMPLATE))
    if case == "grammar":
        with pytest.raises(UnsupportedError, match="cannot do grammar"):
            CASES[case](engine)
    else:
        CASES[case](engine, seed=1)


@pytest.mark.parametrize("case", CASES)
def test_a_server_that_ignores_a_constraint_fails_the_request(engine, server, case):
    server.enforces = False
    with pytest.raises(BatchError, match=f"did not enforce {case}"):
        CASES[case](engine, seed=1)


@pytest.mark.parametrize(
    ("text", "config", "problem"),
    [
        ('{"sure": true, "stars": 9}', {"json_schema": Verdict}, r"maximum does not hold at \$.stars"),
        ('{"sure": true', {"json_schema": Verdict}, "not JSON"),
        ("Sure, here", {"json_schema": Verdict, "max_tokens": 3}, "does not begin"),
        ('"' + "a" * 60 + '!"', {"json_schema": {"type": "string", "pattern": "^(a+)+$"}}, "pattern"),
        ('"soon"', {"json_schema": {"type": "string", "format": "date"}}, "format"),
        ("12", {"regex": r"\d{3}"}, "ends too soon"),
    ],
    ids=["keyword", "cut", "prose", "slow pattern", "format", "short"],
)
def test_what_a_server_lets_through_is_named(engine, server, text, config, problem):
    server.enforces, server.script = False, [*engine.tokenize(text), tiny.EOS]
    with pytest.raises(EngineError, match=problem):
        engine.submit("Hi", config).result()


def test_any_spacing_and_order_of_keys_passes(engine, server):
    server.enforces, server.script = False, [*engine.tokenize('\n{ "stars":2,\n"sure" : false } '), tiny.EOS]
    assert one(engine, "Hi", json_schema=Verdict).parsed == Verdict(sure=False, stars=2)


@pytest.mark.parametrize("text", ["caf\u00e9 \U0001f600", 'a "b" \\ / \n\t\x01\x7f'], ids=["unicode", "escapes"])
def test_a_pattern_is_held_to_the_value_however_it_is_escaped(engine, server, text):
    server.enforces, server.script = False, [*engine.tokenize(json.dumps(text)), tiny.EOS]
    assert one(engine, "Hi", json_schema={"type": "string", "pattern": "^[^z]+$"}).parsed == text


def test_an_answer_that_the_request_cuts_is_not_blamed_on_the_server(engine):
    cuts = [{"max_tokens": 2}, {"stop": "c"}, {"stop_token_ids": engine.tokenize("c")}]
    assert [one(engine, "Hi", choices=["abcd"], **cut).text for cut in cuts] == ["ab"] * 3


@pytest.mark.parametrize(
    ("request_", "config", "kind", "message"),
    [
        ("Hi", {"json_schema": {"unevaluatedItems": False}}, InvalidRequestError, "unevaluatedItems"),
        ("Hi", {"json_schema": {"$ref": "other.json"}}, InvalidRequestError, "cannot be enforced"),
        ("Hi", {"regex": "(["}, InvalidRequestError, "regex|cannot be enforced"),
        ("Hi", {"logits_processors": [max]}, UnsupportedError, "logits_processors"),
        ("Hi", {"thinking_token_budget": 4, "logprobs": True}, UnsupportedError, "logprobs with a thinking budget"),
        (asking(), {"choices": ["a"]}, UnsupportedError, "cannot choose"),
        (asking(tool_choice="required"), {"logprobs": True}, UnsupportedError, "forced tool call"),
    ],
)
def test_refused_before_any_work(engine, server, request_, config, kind, message):
    with pytest.raises(kind, match=message):
        engine.submit(request_, config)
    assert not server.bodies("/generate")


def test_a_long_chain_of_rules_is_refused_before_it_can_overflow_the_stack(engine, server):
    def chains(length):
        links = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(length)}
        yield {"json_schema": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}}
        rules = (f'r{at}: "a" r{at + 1}' for at in range(length))
        yield {"grammar": "\n".join(["start: r0", *rules, f'r{length}: "b"'])}

    for config in chains(490):
        engine.submit("Hi", config | {"max_tokens": 1}).cancel()
    for config in chains(5000):
        with pytest.raises(InvalidRequestError, match="at most 500 rules"):
            engine.submit("Hi", config)


def test_logprobs_under_a_constraint_are_flagged(engine):
    assert one(engine, "Hi", choices=["a"], logprobs=True).inexact == ["logprobs"]


def test_calls_that_the_model_chooses_are_read_here(engine, server):
    server.script = [*engine.tokenize('So <tool_call>{"name": "walk", "arguments": {}}</tool_call>'), tiny.EOS]
    choice = one(engine, asking()).choices[0]
    assert (choice.message.content, choice.message.tool_calls[0].function.name) == ("So", "walk")
    assert choice.finish_reason == "tool_calls"


def test_several_forced_calls_and_one_that_is_cut(engine, server):
    calls = [{"name": "walk", "arguments": {"unit": "miles"}}, {"name": "wait", "arguments": {"unit": "days"}}]
    server.script = engine.tokenize(json.dumps(calls, separators=(",", ":")))
    message = one(engine, asking(tool_choice="required")).choices[0].message
    assert [call.function.name for call in message.tool_calls] == ["walk", "wait"]
    choice = one(engine, asking(tool_choice="required"), max_tokens=9).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls, choice.message.malformed_tool_call) == (
        "length",
        None,
        True,
    )


@pytest.mark.parametrize(
    ("wish", "opened", "config", "thought", "answer"),
    [
        ("<think>hm</think>\n\nno", False, {"choices": ["yes"]}, "hm", "yes"),
        ("hm</think>no", True, {"choices": ["yes"]}, "hm", "yes"),
        ("<thin air", False, {"choices": ["yes"]}, None, "yes"),
        ("<think>hm", False, {"choices": ["yes"]}, "hm", "yes"),
        ("<think>a;b</think>\n\n7;x", False, {"regex": "7;x", "stop": ";"}, "a;b", "7"),
        ("<think>abcdef", False, {"choices": ["yes"], "thinking_token_budget": 3}, "abc", "yes"),
        ("abcdef", True, {"choices": ["yes"], "thinking_token_budget": 0}, None, "yes"),
        ("<think>hm</think>\n\nno", False, {"thinking_token_budget": 30}, "hm", "no"),
        ("<think>abcdef", False, {"choices": ["yes"], "max_tokens": 10}, "abc", ""),
        ("<think>abcdef", False, {"choices": ["yes"], "max_tokens": 11, "thinking_token_budget": 3}, "abc", ""),
    ],
)
def test_a_constraint_holds_after_the_thinking(thinker, wish, opened, config, thought, answer):
    engine = thinker(wish)
    request = InferRequest([{"role": "user", "content": "Hi"}], chat_template_kwargs={"opened": opened})
    response = one(engine, request, seed=1, **config)
    (choice,) = response.choices
    assert (choice.message.reasoning_content, choice.message.content) == (thought, answer)
    assert choice.finish_reason == ("stop" if answer else "length")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        len(response.prompt_token_ids),
        len(choice.token_ids),
    )
    assert token_ids(engine.submit(request, {"seed": 1, **config}).result()) == token_ids(response)


def test_a_budget_gives_a_local_engines_tokens(folder, keep, server):
    options = {"chat_template": THINKING_TEMPLATE}
    request = InferRequest([{"role": "user", "content": "Hi"}], chat_template_kwargs={"opened": True})
    engines = (
        load_engine(folder, "sglang", base_url=server.url, **options),
        load_engine(folder, "transformers", **options),
    )
    found, expected = (
        one(keep(each), request, thinking_token_budget=5, max_tokens=30, temperature=0) for each in engines
    )
    assert token_ids(found) == token_ids(expected) and found.text == expected.text != ""


def test_scores_are_a_local_backends_and_tell_the_weights(engine, server, reference):
    pairs, server.weight_version = [("good", " night to you"), ("", "a")], "step-7"
    for found, expected in zip(engine.score(pairs), reference.score(pairs), strict=True):
        assert (found.logprob, found.is_greedy) == (pytest.approx(expected.logprob, abs=1e-3), expected.is_greedy)
        assert found.weight_version == "step-7"


def test_an_answer_from_two_versions_of_the_weights_fails(engine, server):
    def generate(body):
        for number, event in enumerate(MockSGLang.route_generate(server, body)):
            server.weight_version = str(number)
            yield event

    server.routes["/generate"] = generate
    with pytest.raises(EngineError, match="weights changed"):
        engine.submit("Hi", {"max_tokens": 4, "ignore_eos": True}).result()


def adapted(name):
    return InferRequest(prompt="Hi", adapter=name)


def test_an_adapter_is_the_servers_own_or_one_loaded_here(engine, server):
    server.adapters["theirs"] = "/adapters/t"
    engine.load_adapter("mine", "/adapters/m")
    for name, path in (("theirs", "/adapters/t"), ("mine", "/adapters/m")):
        one(engine, adapted(name), max_tokens=1)
        assert server.adapters[server.bodies("/generate")[-1]["lora_path"]] == path
    with pytest.raises(InvalidRequestError, match="never been loaded"):
        engine.submit(adapted("other")).result()
    with pytest.raises(LoadError, match="cannot load the adapter"):
        engine.load_adapter("mine", "/nowhere")
    with pytest.raises(InvalidRequestError, match="unknown adapter 'theirs'"):
        engine.unload_adapter("theirs")
    assert engine.adapters == {"mine": "/adapters/m"}
    engine.close()
    assert list(server.adapters) == ["theirs"]


def test_replacing_an_adapter_waits_for_its_requests_and_takes_a_new_name(engine, server):
    go, used = threading.Event(), []

    def generate(body):
        go.wait(30)
        used.append((body["lora_path"], server.adapters[body["lora_path"]]))
        return MockSGLang.route_generate(server, body)

    engine.load_adapter("a", "/adapters/old")
    server.routes["/generate"] = generate
    before = engine.submit(adapted("a"), {"max_tokens": 1})
    (reload := threading.Thread(target=engine.load_adapter, args=("a", "/adapters/new"))).start()
    wait_until(lambda: engine._dispatcher._change is not None)
    after = engine.submit(adapted("a"), {"max_tokens": 1})
    go.set()
    before.result(), after.result(), reload.join()
    assert [path for _, path in used] == ["/adapters/old", "/adapters/new"] and used[0][0] != used[1][0]
    engine.unload_adapter("a")
    assert server.adapters == engine.adapters == {}


def test_what_no_grammar_can_hold_is_not_sent_and_is_checked_afterwards(engine, server):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    for text, finish in (("[1,2]", "stop"), ("[1,1]", "content_filter")):
        server.script = [*engine.tokenize(text), tiny.EOS]
        assert one(engine, "Hi", json_schema=schema).choices[0].finish_reason == finish
    assert "uniqueItems" not in server.bodies("/generate")[0]["sampling_params"]["json_schema"]


def test_a_strict_call_that_does_not_fit_is_flagged(engine, server):
    server.script = [*engine.tokenize('<tool_call>{"name": "walk", "arguments": {"unit": 3}}</tool_call>'), tiny.EOS]
    response = one(engine, InferRequest([{"role": "user", "content": "Hi"}], tools=[{**TOOLS[1], "strict": True}]))
    assert (response.choices[0].message.malformed_tool_call, response.inexact) == (True, ["strict"])


@pytest.mark.parametrize(("channel", "thought"), [("analysis", "hm"), ("final", None)])
def test_a_constraint_and_a_forced_call_hold_on_a_model_with_channels(folder, keep, server, channel, thought):
    marks = "{# <|start|>assistant<|channel|>analysis<|message|><|end|><|channel|>final<|message|> #}"
    template = marks + "{{ tools | length if tools }}{{ messages[-1].content }}:"
    engine = keep(load_engine(folder, "sglang", base_url=server.url, chat_template=template))
    server.script = engine.tokenize(f"<|channel|>{channel}<|message|>hm<|end|>")
    message = one(engine, "Hi", choices=["yes"], seed=1).choices[0].message
    assert (message.reasoning_content, message.content) == (thought, "yes")
    message = one(engine, asking(tool_choice="walk"), seed=1).choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls[0].function.name) == (thought, "", "walk")
