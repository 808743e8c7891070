"""What each chat template in TRL's wheel renders for a call or a thought reads back as that, and can be appended."""

import functools
import importlib.util
import json
import os
import re
from pathlib import Path

import pytest
from forcing import ForbiddenError, ForcedEngine, calls_of, marked_tokenizer

from framework import InferRequest

TRL = importlib.util.find_spec("trl")  # which does not import it
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else None
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))} if FOLDER else {}
pytestmark = pytest.mark.skipif(not SOURCES, reason="needs trl, for its chat templates")

TAKE_NO_TOOLS = ("olmo3_think", "phi4_mini", "mistral_v2")  # they mention tools, but never render a request's
# These show no call from a message as we give it, so a sibling shows what their models write.
RENDERED_BY = {
    "lfm2": "lfm2_v2",
    "lfm2_v3": "lfm2_v2",
    "deepseekv3_v3": "deepseekv3_v4",
    "deepseek_r1_distill": "deepseekv3",
    "deepseek_r1_distill_v2": "deepseekv3_v2",
}
WITH_TOOLS = [
    name
    for name, source in SOURCES.items()
    if re.search(r"\btool(s|_calls)\b", source) and not name.startswith(TAKE_NO_TOOLS)
    if os.environ.get("FRAMEWORK_TEST_ALL_TEMPLATES") or not name.endswith("_training")  # which add only loss marks
]
ESCAPES_NOTHING = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")  # so their strings are not Python's
TURN_ENDS = (
    r"<\|(im_end|eot_id|eot|observation|user|call|return|content_model_end_sampling)\|>|</s>|<turn\|>"
    r"|<\|tool_response>|\n?</assistant>|<.end▁of▁sentence.>"
)
MARK = r"<[|\uff5c][^<>\s'\"+]+>|<\w+\|>|<\|\"\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_\w+)>"

PROPERTIES = {
    "code": {"type": "string", "description": "Digits."},
    "count": {"type": "integer", "description": "How many."},
    "draft": {"type": "boolean", "description": "Whether to hold it."},
    "note": {"type": "string", "description": "Any text."},
    "place": {
        "type": "object",
        "description": "Where.",
        "properties": {"tags": {"type": "array", "items": {"type": "string"}}},
    },
}
SEND = {
    "name": "send",
    "description": "Sends.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["code"]},
}
PING = {"name": "send_ping", "description": "Pings.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": each} for each in (SEND, PING)]
STRICT = [{"type": "function", "function": each | {"strict": True}} for each in (SEND, PING)]
ARGUMENTS = {"code": "007", "count": 12, "draft": True, "note": 'a < b, "é"\n</p> it\'s', "place": {"tags": ["x", "1"]}}
QUESTION = [{"role": "user", "content": "Go on?"}]


@functools.cache
def tokenizer_with(marks):
    return marked_tokenizer(marks)


def tokenizer_for(source):
    marks = {mark for mark in re.findall(MARK, source) if "DSML" not in mark} | {
        *re.findall("\uff5cDSML\uff5c", source)
    }
    return tokenizer_with(tuple(sorted(marks)))


def turn(calls, thought):
    listed = [
        {"id": f"abcdefgh{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    thoughts = {"reasoning_content": "Let me see.", "thinking": "Let me see."} if thought else {}
    return {"role": "assistant", "content": "" if calls else "Four.", **thoughts} | (
        {"tool_calls": listed} if calls else {}
    )


def reply_in(source, message, **variables):
    """What the template has after its generation prompt, as transformers renders it."""

    def render(messages, **more):
        text = tokenizer_for(source).apply_chat_template(
            messages, tools=TOOLS, chat_template=source, tokenize=False, **variables, **more
        )
        return text.partition("Go on?")[2]

    try:
        whole = render([*QUESTION, message])
    except TypeError:  # it wants the arguments as text
        calls = [
            call
            | {
                "function": call["function"]
                | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            }
            for call in message["tool_calls"]
        ]
        whole = render([*QUESTION, message | {"tool_calls": calls}])
    prompt = render(QUESTION, add_generation_prompt=True)
    if not whole.startswith(prompt):  # it renders a finished turn without the tags that its prompt ends in
        bare = re.sub(r"<think>\s*$|<\|channel>thought\n<channel\|>$", "", prompt)
        assert whole.startswith(bare)
        whole = prompt + "</think>\n\n" * ("<think>" in prompt[len(bare) :]) + whole[len(bare) :]
    return re.split(TURN_ENDS, whole[len(prompt) :])[0].removesuffix("\n")


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_round_trip(name):
    source, own = SOURCES[name], name.removesuffix("_training")
    rendering = SOURCES[RENDERED_BY.get(own, name)]
    engine = ForcedEngine(tokenizer_for(source + rendering), chat_template=source)
    variables = {"enable_thinking": True} if "enable_thinking" in source else {}
    ask = functools.partial(InferRequest, QUESTION, chat_template_kwargs=variables)
    calls = [("send", ARGUMENTS), ("send_ping", {})][: 1 if name.startswith(("llama3", "gptoss")) else 2]

    text = reply_in(rendering, turn([], thought=True), **variables)
    message = engine.says(text, ask()).message
    assert (message.reasoning_content, message.content) == ("Let me see." if "Let me" in text else None, "Four.")
    assert engine.says(text, ask(), choices=["Four."]).message == message

    text = reply_in(rendering, turn(calls, thought=True), **variables)
    choice = engine.says(text, ask(tools=TOOLS))
    message = choice.message
    assert (calls_of(choice), message.content, choice.finish_reason) == (calls, "", "tool_calls")
    assert message.reasoning_content == ("Let me see." if "Let me" in text else None)
    assert not message.malformed_tool_call and not engine.response.inexact
    first, *rest = (call.function for delta in engine.deltas for call in delta.tool_calls or [])
    assert first.name == "send" and "007" not in first.arguments and len(rest) > 10

    # Any provider's ids will do, and a tool needs no more than a name.
    history = message.model_dump(exclude_none=True)
    for at, call in enumerate(history["tool_calls"]):
        call["id"] = f"toolu_01-{at}"
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Done {call['id'][-1]}."}
        for call in history["tool_calls"]
    ]
    prompt = engine.detokenize(
        engine.tokenize(InferRequest([*QUESTION, history, *results], tools=[*TOOLS, {"name": "bare"}]))
    )
    assert "007" in prompt and all(result["content"] in prompt for result in results)

    held = [("send", ARGUMENTS | {"note": "a < b"} if own in ESCAPES_NOTHING else ARGUMENTS), *calls[1:]]
    if own == "qwen3_coder_v2":  # it renders nested values as Python's, and a grammar holds them to JSON
        held = [("send", {"code": "007"}), *calls[1:]]
    text = reply_in(rendering, turn(held, thought=True), **variables)
    text = text.replace("<|content_text|><|end_message|><|message_model|>", "")  # a forced call has no text before it
    assert calls_of(engine.says(text, ask(tools=TOOLS, tool_choice="required"))) == held
    assert calls_of(engine.says(text, ask(tools=STRICT))) == held
    with pytest.raises(ForbiddenError, match=r"cox$"):
        engine.says(text.replace("code", "coxe"), ask(tools=STRICT))
