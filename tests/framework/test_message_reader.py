"""Thinking and tool calls are read the same however the text is cut."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework import RequestConfig
from framework.pipeline.output.deltas import merge_delta
from framework.pipeline.output.message_reader import MessageReader, Reply
from framework.pipeline.output.thinking import KNOWN_TAGS, Thinking
from framework.pipeline.tools.bundled import find_format
from framework.pipeline.tools.calls import Calling

THINK, MAGISTRAL, *_ = KNOWN_TAGS


def loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def read(pieces, format=None, thinking=None, stop=(), parallel=True):
    calling = format and Calling(format=find_format(format, ""), names=frozenset({"ping", "note"}), parallel=parallel)
    reader, message = MessageReader(Reply(thinking=thinking, calling=calling), RequestConfig(stop=stop), 0), {}
    for number, piece in enumerate(pieces, 1):
        if reader.stopped_by is None:
            content, fields = reader.push(piece, last=number == len(pieces))
            merge_delta(message, {"content": content, **fields})
    calls = [
        (call["function"]["name"], loaded(call["function"]["arguments"])) for call in message.pop("tool_calls", [])
    ]
    return message | ({"calls": calls} if calls else {})


def assert_read_as(text, expected, **settings):
    data = text.encode()
    assert read([data], **settings) == expected
    assert read([*(data[at : at + 1] for at in range(len(data))), b""], **settings) == expected
    for first in range(len(data)):
        for second in range(first, len(data), 29):
            assert read([data[:first], data[first:second], data[second:]], **settings) == expected


def hermes(*bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


PING, NOTE = '{"name": "ping", "arguments": {}}', '{"name": "note", "arguments": {"t": "a } é</tool_call>; ["}}'
PINGED, NOTED = ("ping", {}), ("note", {"t": "a } é</tool_call>; ["})


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", hermes(PING), "", [PINGED]),
        ("hermes", f"Let me see.\n{hermes(NOTE, PING)}\n", "Let me see.", [NOTED, PINGED]),
        ("hermes", f"{hermes(PING)} Done.", " Done.", [PINGED]),
        ("hermes", f"<tool_call>{PING}", "", [PINGED]),
        (
            "hermes",
            hermes('{"name": "ping"}', '{"name": "note", "arguments": "{\\"t\\": 1}"}'),
            "",
            [PINGED, ("note", {"t": 1})],
        ),
        ("hermes", hermes('{"name": "note", "arguments": {"t": "\\ud800"}}'), "", [("note", {"t": "\ud800"})]),
        ("hermes", "a < b, <tool> and <tool_cal \n", "a < b, <tool> and <tool_cal \n", []),
        ("llama3", '{"name": "ping", "parameters": {}}', "", [PINGED]),
        ("llama3", f" <|python_tag|>{NOTE}; {PING}", "", [NOTED, PINGED]),
        ("llama3", f"Sure. <|python_tag|>{PING}", "Sure.", [PINGED]),
        ("llama3", ' {"name": "Ada", "age": 3}\n', ' {"name": "Ada", "age": 3}\n', []),
        ("llama3", '{"name": "Ada", "p', '{"name": "Ada", "p', []),
        ("llama3", f"Such as {PING}", f"Such as {PING}", []),
        ("mistral", f"[TOOL_CALLS] [{NOTE}, {PING}]", "", [NOTED, PINGED]),
        (
            "mistral",
            'So.[TOOL_CALLS]ping[ARGS]{}[TOOL_CALLS]note[CALL_ID]a1[ARGS]{"t": 1}',
            "So.",
            [PINGED, ("note", {"t": 1})],
        ),
        ("mistral-v11", "[TOOL_CALLS]ping{}", "", [PINGED]),
        ("hermes", f'<tool_call>[{{"arguments": {{}}, "name": "ping"}}, {NOTE}]</tool_call>', "", [PINGED, NOTED]),
        ("nemotron", f"So. <TOOLCALL>[{NOTE}, {PING}]</TOOLCALL>", "So.", [NOTED, PINGED]),
        ("qwen-xml", "<function=ping>\n</function>\nSo.", "So.", [PINGED]),
        (
            "qwen-xml",
            "<tool_call><function=note><parameter=t>a</parameter> b</parameter></function></tool_call>",
            "",
            [("note", {"t": "a</parameter> b"})],
        ),
        ("olmo3", r"<function_calls>note(t='\x41\d\'', u=None,)", "", [("note", {"t": "A\\d'", "u": None})]),
    ],
)
def test_calls(format, text, content, calls):
    assert_read_as(text, {"content": content} | ({"calls": calls} if calls else {}), format=format)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "Hm. " + hermes('{"name": "pi')),
        ("hermes", hermes('{"name": "unknown", "arguments": {}}')),
        ("hermes", hermes('{"arguments": {}}')),
        ("hermes", "<tool_call>"),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS][]"),
        ("qwen-xml", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        ("lfm2", "<|tool_call_start|>[print(1)]<|tool_call_end|>"),
        ("kimi", "<|tool_calls_section_begin|><|tool_call_begin|>functions.pi"),
    ],
)
def test_a_call_with_no_known_name_stays_in_the_content(format, text):
    assert_read_as(text, {"content": text, "malformed_tool_call": True}, format=format)


@pytest.mark.parametrize(
    ("format", "text", "arguments"),
    [
        ("hermes", hermes('{"name": "ping", "arguments": {'), "{"),
        ("hermes", hermes('{"name": "ping", "arguments": [1]}'), ""),
        ("hermes", hermes('{"name": "ping", "arguments": {"a": NaN}}'), '{"a": NaN}}'),
        ("hermes", hermes('{"name": "ping", "arguments": {"a": 1}'), '{"a": 1'),
        ("hermes", hermes(PING + " and more"), "{ and more"),
        ("llama3", '{"name": "ping", "parameters": {"a": ', '{"a": '),
        ("llama3", '{"name": "ping", "param', ""),
        ("llama3", '{"name": "ping"', ""),
        ("mistral", "[TOOL_CALLS]ping[ARGS]{", "{"),
        ("glm", "<tool_call>ping<arg_key>a</arg_key><arg_value>1</arg_value>", '{"a": 1'),
        ("glm", "<tool_call>ping\n}</tool_call>", "{"),
        ("olmo3", "<function_calls>ping(1)</function_calls>", "{1)"),
    ],
)
def test_a_call_that_breaks_after_its_name_is_partial(format, text, arguments):
    assert_read_as(text, {"content": "", "malformed_tool_call": True, "calls": [("ping", arguments)]}, format=format)


def test_a_good_call_beside_a_malformed_one():
    expected = {"content": hermes("{oops"), "malformed_tool_call": True, "calls": [PINGED]}
    assert_read_as(hermes("{oops", PING), expected, format="hermes")


def test_deep_nesting_is_only_malformed():
    assert read([hermes("[" * 100_000).encode()], format="hermes")["malformed_tool_call"]


def test_one_call_at_a_time():
    assert read([hermes(NOTE, PING).encode()], format="hermes", parallel=False) == {"content": "", "calls": [NOTED]}


@pytest.mark.parametrize(
    ("text", "thinking", "thought", "content"),
    [
        ("42", Thinking(THINK), None, "42"),
        ("<think>\nhm, é\n\nso\n</think>\n\n\n42", Thinking(THINK), "hm, é\n\nso", "\n42"),
        ("hm</think>42", Thinking(THINK, opened=True), "hm", "42"),
        ("hm</think>42", Thinking(THINK), None, "hm</think>42"),
        ("<think>maybe 9</thi", Thinking(THINK), "maybe 9</thi", ""),
        ("<thi", Thinking(THINK), None, "<thi"),
        ("\n<think>a</think>b", Thinking(THINK, expected=True), "a", "b"),
        ("\n a <think>", Thinking(THINK, expected=True), None, "\n a <think>"),
        ("<think>a;b</think>7;x", Thinking(THINK), "a;b", "7"),
        ("[THINK]a[/THINK]\nb", Thinking(MAGISTRAL), "a", "\nb"),
    ],
)
def test_thinking(text, thinking, thought, content):
    expected = {"content": content} | ({"reasoning_content": thought} if thought else {})
    assert_read_as(text, expected, thinking=thinking, stop=[";"])


def test_a_call_that_is_only_thought_of_is_none():
    expected = {"reasoning_content": hermes(PING), "content": "", "calls": [("note", {})]}
    text = f"<think>{hermes(PING)}</think>\n\n" + hermes('{"name": "note"}')
    assert_read_as(text, expected, format="hermes", thinking=Thinking(THINK))


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", PING, NOTE),
    *("<function=note>", "<parameter=t>", "</parameter>", "</function>", "<|tool_call_start|>[", "note(t=", "'", ")"),
    *("ping", "{}", "{", "}", "[", "]", '"', ";", ", ", "<", "\n", " ", "\u00a0", "é", "a"),
]


@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=10),
    cuts=st.lists(st.integers(0, 120), max_size=12),
    format=st.sampled_from(["hermes", "llama3", "mistral", "qwen-xml", "glm", "lfm2"]),
    thinking=st.builds(Thinking, st.just(THINK), st.booleans(), st.booleans()),
)
def test_any_text_in_any_pieces(fragments, cuts, **settings):
    data, edges = "".join(fragments).encode(), [0, *sorted(cuts), None]
    whole = read([data], **settings)
    assert read([data[start:end] for start, end in itertools.pairwise(edges)], **settings) == whole
    if "calls" not in whole:
        assert read([data], thinking=settings["thinking"])["content"] == whole["content"]
