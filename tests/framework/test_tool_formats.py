"""Typed arguments, strict tools, channels, response templates, histories and effort."""

import functools
import json

import pytest
from forcing import ForbiddenError, ForcedEngine, calls_of, marked_tokenizer
from schemas import DIGIT, record

from framework import InferRequest, InvalidRequestError, UnsupportedError
from framework.pipeline.tools.bundled import LAYOUTS

HI = [{"role": "user", "content": "Hi"}]
CHAT = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
TEXT = {"type": "string"}
PLAIN = marked_tokenizer()
BY_NAME = {layout.name: layout for layout in LAYOUTS}


@functools.cache
def engine_for(tool_format=None, template=CHAT):
    return ForcedEngine(PLAIN, chat_template=template, tool_format=tool_format)


def ask(parameters=None, strict=False, **fields):
    return InferRequest(HI, tools=[{"name": "f", "parameters": parameters, "strict": strict}, {"name": "g"}], **fields)


NODE = {"$ref": "#/$defs/node"}
RICH = {
    "$defs": {"node": record(k={"enum": ["a", "ab"]}, next={"anyOf": [NODE, {"type": "null"}]})},
    **record(
        a={"type": "string", "pattern": "^0[0-9]+$", "maxLength": 3},
        b={"type": "array", "items": DIGIT, "minItems": 1, "maxItems": 2, "uniqueItems": True},
        c=NODE,
        d={"type": "object", "additionalProperties": {"type": "boolean"}},
        e={"anyOf": [TEXT, {"type": "null"}]},
    ),
    "required": ["a", "c"],
}
FIT = {"a": "007", "b": [1, 2], "c": {"k": "a", "next": {"k": "ab", "next": None}}, "d": {"x": True}, "e": '<"\\\n'}


@pytest.mark.parametrize("layout", LAYOUTS, ids=BY_NAME)
def test_every_format_holds_a_forced_or_strict_call_in_its_own_spelling(layout):
    engine = engine_for(layout.name)

    def written(arguments):
        text = layout.write([("f", arguments)])
        return text.replace('": ', '":').replace(", ", ",") if layout.name == "inkling" else text

    for request in (ask(RICH, tool_choice="required"), ask(RICH, strict=True)):
        for arguments in (FIT, {"a": "01", "c": {"k": "a", "next": None}}):
            assert calls_of(engine.says(written(arguments), request)) == [("f", arguments)]
        for wrong in ({"a": "7"}, {"b": []}, {"c": {"k": "b"}}, {"z": 1}):
            with pytest.raises(ForbiddenError):
                engine.says(written(FIT | wrong), request)
    choice = engine.says(written(FIT | {"b": [1, 1]}), request)
    assert (choice.finish_reason, choice.message.malformed_tool_call) == ("stop", True)
    with pytest.raises(ValueError, match="Expecting"):
        calls_of(choice)
    assert calls_of(engine.says(layout.write([("f", FIT)]), ask(RICH))) == [("f", FIT)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "kimi",
            '<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"n": 1}'
            "<|tool_call_end|><|tool_calls_section_end|>",
        ),
        ("nemotron", '<TOOLCALL>[{"name": "f", "arguments": {"n": 1}}]</TOOLCALL>'),
        ("smollm2", '<tool_call>[{"name": "f", "arguments": {"n": 1}}]</tool_call>'),
        (
            "deepseek-v3.2",
            '<|DSML|function_calls>\n<|DSML|invoke name="f">\n<|DSML|parameter name="n" string="false">1'
            "</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|function_calls>".replace("|", "\uff5c"),
        ),
    ],
)
def test_a_format_that_a_template_only_describes(name, text):
    engine = engine_for(None, f"Call so: {text}{CHAT}")
    choice = engine.says(f"Sure.\n{text}", ask())
    assert (calls_of(choice), choice.message.content, engine.response.inexact) == ([("f", {"n": 1})], "Sure.", [])
    history = InferRequest([*HI, choice.message, {"role": "tool", "content": "ok"}], tools=ask().tools)
    assert BY_NAME[name].write([("f", {"n": 1})]) in engine.detokenize(engine.tokenize(history)).partition("Sure.")[2]


def test_an_empty_list_is_how_smollm2_declines():
    message = engine_for("smollm2").says("<tool_call>[]</tool_call>", ask()).message
    assert (message.content, message.tool_calls, message.malformed_tool_call) == ("", None, None)


def test_strict_leaves_text_and_other_tools_free():
    for name in ("hermes", "glm", "gemma4", "lfm2"):
        engine, call = engine_for(name), BY_NAME[name].write([("g", {"any": [1]})])
        assert engine.says("No <tool> at all.", ask(RICH, strict=True)).message.content == "No <tool> at all."
        choice = engine.says(
            f"<think>Hm</think>So:\n{call}\n{call} Done.", ask(RICH, strict=True), split_reasoning=True
        )
        assert (calls_of(choice), choice.message.content) == ([("g", {"any": [1]})] * 2, "So: Done.")
    assert engine_for("llama3").says('{"age": 3}', ask(RICH, strict=True)).message.content == '{"age": 3}'
    choice = engine.says(BY_NAME["lfm2"].write([("f", {})]), ask(RICH, strict=True), min_tokens=1)
    assert choice.message.malformed_tool_call and engine.response.inexact == ["strict"]


def test_raw_values_take_their_types_from_the_schema():
    optional = {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}
    for schema, text, value in [
        *((TEXT, each, each) for each in ("007", "true", "null", '{"a": 1}', "", " a\n", '"q"')),
        *((optional, *each) for each in (("12", "12"), ("None", None), ("x" * 40, "x" * 40))),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1.5e3", 1500.0),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "1, 2", "1, 2"),
    ]:
        call = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
        choice = engine_for("qwen-xml").says(call, ask({"$defs": {"text": TEXT}, **record(v=schema)}))
        assert choice.message.tool_calls[0].function.arguments == json.dumps({"v": value}), (schema, text)


def test_channels():
    marks = ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>")
    engine = ForcedEngine(marked_tokenizer(marks), chat_template=CHAT + "{# <|channel|><|message|> #}")
    thought, start = "<|channel|>analysis<|message|>Hm é<|end|>", "<|start|>assistant"
    answer = f"{thought}{start}{thought}{start}<|channel|>final<|message|>A final; word"
    message = engine.says(answer, HI, stop=["assistant", ";"]).message
    assert (message.reasoning_content, message.content) == ("Hm é\n\nHm é", "A final")
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'
    text = f"{thought}{start}<|channel|>commentary<|message|>One moment.<|end|>{start}{call}"
    for choice in (engine.says(text + "<|call|>", ask()), engine.says(text, ask(record(n=DIGIT), strict=True))):
        assert (calls_of(choice), choice.message.content) == ([("f", {"n": 1})], "One moment.")
    assert engine.says(call.replace(".f", ".other"), ask()).message.malformed_tool_call
    assert engine.says(answer, HI, max_tokens=len("xanalysisxHm é".encode()) + 5).message.content == ""
    assert engine.says("No header.", HI).message.content == "No header."
    spent = f"<|channel|>analysis<|message|>Hm<|end|>{start}<|channel|>final<|message|>7"
    assert engine.says(spent, HI, json_schema=DIGIT, thinking_token_budget=2).message.parsed == 7
    assert engine.response.usage.completion_tokens_details.reasoning_tokens == len(["<|message|>", "H", "m", "<|end|>"])
    with pytest.raises(ForbiddenError):
        engine.says(spent.replace("Hm", "Hmm"), HI, thinking_token_budget=2)


def with_response_template(calls, template=CHAT, **fields):
    spec = {
        "start_anchor": "assistant: ",
        "fields": {"tool_calls": {"repeats": True, **calls}, "content": {}, **fields},
    }
    return ForcedEngine(marked_tokenizer(["<|do|>", "<|done|>"], response_template=spec), chat_template=template)


def test_a_checkpoints_response_template_has_the_last_word():
    calls = {
        "open_pattern": r"<\|do\|>(?P<name>\w+)\n",
        "close": "<|done|>",
        "content": "kv-lines",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    engine = with_response_template(calls, "<tool_call>" + CHAT, thinking={"open": "((", "close": "))"})
    request, text = ask(record(n=DIGIT, code=TEXT)), "((Hm))So.<|do|>f\nn: 1\ncode: 007\n<|done|>"
    choice = engine.says(text, request)
    assert calls_of(choice) == [("f", {"n": 1, "code": "007"})] and not engine.response.inexact
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm", "So.")
    assert next(each.tool_calls[0].function.arguments for each in engine.deltas if each.tool_calls) == ""
    cut = engine.says(text.removesuffix("7\n<|done|>"), request)
    assert (cut.finish_reason, cut.message.malformed_tool_call, cut.message.tool_calls[0].function.name) == (
        "stop",
        True,
        "f",
    )
    unknown = engine.says("<|do|>other\n<|done|>", request).message
    assert unknown.malformed_tool_call and "other" in unknown.content
    assert engine.says("((Hm))\nFour.", HI).message.content == "Four."
    with pytest.raises(UnsupportedError, match="none can be forced"):
        engine.submit(ask(tool_choice="required"))


def test_a_response_template_that_raises_is_a_malformed_call():
    engine = with_response_template({"open": "<|do|>", "close_pattern": r"<\|done\|>\s*", "content": "json"})
    choice = engine.says('<|do|>{oops<|done|>So<|do|>{"name": "g", "arguments": {}}<|done|>', ask())
    assert (calls_of(choice), choice.message.content) == ([("g", {})], "<|do|>{oops<|done|>So")
    assert choice.message.malformed_tool_call


def test_a_response_template_can_point_to_a_bundled_format():
    engine = with_response_template({"open": "<tool_call>", "close": "</tool_call>", "content": "json"})
    text = BY_NAME["hermes"].write([("g", {})])
    assert calls_of(engine.says(text, ask(tool_choice="g"))) == [("g", {})] and not engine.response.inexact


def test_a_response_template_may_close_a_call_with_the_end_of_the_turn():
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": r"<\|do\|>(?P<name>\w+) ", "close": "</s>", "content": "kv-lines"}
    engine, text = with_response_template(calls | {"transform": {"function": function}}), "<|do|>g n: 12"
    assert calls_of(engine.says(text, ask())) == [("g", {"n": "12"})]
    assert engine.says(text, ask(), max_tokens=7).message.malformed_tool_call


def test_a_response_template_whose_anchor_covers_the_opening_tag_keeps_the_stream():
    thinking = {"open_pattern": r"(?=.*?</think>)", "close": "</think>"}
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    engine = with_response_template(calls, CHAT + "<think>{# </think> #}", thinking=thinking)
    assert engine.says("Hm</think>Four.", HI).message.content == "Four." and engine.deltas[0].reasoning_content == "H"


def rendering(call, before="", after=""):
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return CHAT.replace(
        "{{ m.content }}", "{{ m.content }}{% if m.tool_calls %}" + before + calls + after + "{% endif %}"
    )


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            rendering("<act>{{ c.function.name }}\n{{ c.function.arguments | tojson }}</act>"),
            '<act>f\n{"n": 1}</act><act>g\n{}</act>',
        ),
        (
            rendering(
                '{"tool": "{{ c.function.name }}", "with": {{ c.function.arguments | tojson }}}'
                '{{ ", " if not loop.last }}',
                "<acts>[",
                "]</acts>",
            ),
            '<acts>[{"tool": "f", "with": {"n": 1}}, {"tool": "g", "with": {}}]</acts>',
        ),
    ],
)
def test_a_format_is_inferred_from_how_a_template_renders_calls(template, text):
    engine = engine_for(None, template)
    for fields in ({}, {"tool_choice": "required"}, {"strict": True}):
        choice = engine.says(text, ask(record(n=DIGIT), **fields))
        assert (calls_of(choice), choice.message.content, engine.response.inexact) == (
            [("f", {"n": 1}), ("g", {})],
            "",
            [],
        )


def prompt_of(template, *messages, **fields):
    engine = engine_for(None, template)
    return engine.detokenize(engine.tokenize(InferRequest([*HI, *messages], **fields)))


def test_a_history_from_another_provider():
    calls = [{"id": f"toolu_{name}", "function": {"name": name, "arguments": '{"n": 1, "t": "cu'}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": f"toolu_{name}", "content": f"from {name}"} for name in "gf"]
    history = [{"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": calls}, *results]
    shown = "{{ c.id }} {{ c.function.name }} {{ c.function.arguments.items() | list }};"

    def template(check="", marks=""):
        return rendering(check + shown).replace("{{ m.role }}", "{{ m.thinking }}{{ m.tool_call_id }}") + marks

    nine = prompt_of(template("{{ raise_exception('id') if c.id | length != 9 }}"), *history)
    assert (
        "Hm: call00000 f [('n', 1), ('t', 'cu')];call00001 g" in nine and "call00000: from fcall00001: from g" in nine
    )
    kimi = prompt_of(template(marks="<|tool_calls_section_begin|>"), *history)
    assert "functions.f:0 f" in kimi and "functions.g:1: from g" in kimi
    single = prompt_of(template("{{ raise_exception('one') if loop.length > 1 }}"), *history)
    assert single.index(" f [") < single.index("from f") < single.index(" g [") < single.index("from g")


def test_reasoning_effort():
    switch, word = CHAT + "{{ enable_thinking }}", CHAT + "{{ reasoning_effort }}"
    levels = word + "{{ raise_exception('?') if reasoning_effort not in ['low', 'high'] }}"
    for template, effort, shown, inexact in [
        (switch, "none", "False", False),
        (switch, "low", "True", False),
        (word, "minimal", "minimal", False),
        (levels, "high", "high", False),
        (levels, "max", "high", True),
        (levels + "{# </think> #}", "none", "low", True),
        (CHAT, "high", "", True),
        (CHAT, "none", "", False),
    ]:
        engine = engine_for(None, template)
        engine.says("", InferRequest(HI, reasoning_effort=effort))
        assert engine.detokenize(engine.response.prompt_token_ids).endswith(f"assistant: {shown}")
        assert engine.response.inexact == ["reasoning_effort"] * inexact
        if effort == "none":
            first = engine.response
            engine.says("", InferRequest(HI, chat_template_kwargs={"enable_thinking": False}))
            assert (engine.response.prompt_token_ids, engine.response.inexact) == (
                first.prompt_token_ids,
                first.inexact,
            )
    assert prompt_of(switch, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}).endswith("False")
    with pytest.raises(InvalidRequestError, match="only to messages"):
        InferRequest(prompt="Hi", reasoning_effort="low")


def test_a_prefill_continues_the_thought_that_the_template_opened():
    request = InferRequest([*HI, {"role": "assistant", "content": "So"}], continue_final_message=True)
    message = engine_for(None, CHAT + "<think>\n").says("x</think>y", request).message
    assert (message.reasoning_content, message.content) == ("x", "y")


@pytest.mark.parametrize("name", sorted(BY_NAME.keys() - {"gpt-oss", "muse", "inkling"}))  # whose answers have headers
def test_beside_tools_a_schema_can_still_be_answered(name):
    engine, layout = engine_for(name), BY_NAME[name]
    for answer in ({"name": "Ada", "age": 3}, {"name": "f", "age": 3}, {"age": 3}):
        schema = record(**{key: TEXT if key == "name" else DIGIT for key in answer})
        assert engine.says(json.dumps(answer), ask(), json_schema=schema).message.parsed == answer
        assert calls_of(engine.says(layout.write([("f", {})]), ask(), json_schema=schema)) == [("f", {})]


@pytest.mark.parametrize("call", ['{"name": "f", "a": 1}', '{"name": "f", "input": {"a": 1}}'])
def test_misplaced_arguments_do_not_pass_for_none(call):
    assert engine_for("hermes").says(f"<tool_call>{call}</tool_call>", ask()).message.malformed_tool_call


def test_a_tool_keeps_its_schema_and_strictness_wherever_they_are_written():
    function = {"name": "f", "parameters": record(a=TEXT), "strict": True}
    tools = [{"name": "f", key: record(a=TEXT), "strict": True} for key in ("input_schema", "inputSchema")]
    for tool in (*tools, {"function": {"name": "f", "parameters": record(a=TEXT)}, "strict": True}):
        assert InferRequest(HI, tools=[tool]).tools == [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("later", "expected"),
    [("{{ m.content }}|", "A|B|Hi|"), ("", "A\n\nB|Hi|"), ("{{ raise_exception('Only one') }}", "A\n\nB|Hi|")],
)
def test_opening_system_messages_are_joined_where_the_template_takes_one(later, expected):
    body = "{% if m.role == 'system' and not loop.first %}" + later + "{% else %}{{ m.content }}|{% endif %}"
    engine = engine_for(None, "{% for m in messages %}" + body + "{% endfor %}")
    request = InferRequest([{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *HI])
    assert engine.detokenize(engine.tokenize(request)) == expected


def test_what_other_apis_keep_beside_the_content_is_not_lost():
    engine, turn = engine_for(), {"role": "assistant", "content": None}
    assert "Never" in engine.detokenize(engine.tokenize(InferRequest([*HI, turn | {"refusal": "Never"}, *HI])))
    for name, value in (("function_call", {"name": "f", "arguments": "{}"}), ("images", ["cat.png"])):
        with pytest.raises(InvalidRequestError, match=f"message 1.*{name}"):
            engine.tokenize(InferRequest([*HI, turn | {name: value}, *HI]))


def test_results_are_rendered_in_the_order_of_their_calls():
    def prompt(call_ids, result_ids):
        calls = [{"id": each, "function": {"name": "f", "arguments": {}}} for each in call_ids]
        results = [{"role": "tool", "tool_call_id": each, "content": each} for each in result_ids]
        request = InferRequest([*HI, {"role": "assistant", "tool_calls": calls}, *results])
        return "".join(engine_for(None, f"<tool_call>{CHAT}").preparer.encoder.encode(request).text.split("tool: ")[1:])

    assert prompt("abc", "cab").startswith("a\nb\nc\n")
    assert prompt("aba", "aba").startswith("a\nb\na\n")
    assert prompt("ab", "xa").startswith("x\na\n")


def test_an_argument_left_open_does_not_swallow_the_next():
    text = BY_NAME["qwen-xml"].write([("f", {"a": "x", "b": "y"})]).replace("\n</parameter>", "", 1)
    assert engine_for("qwen-xml").says(text, ask()).message.malformed_tool_call
