"""The formats of tool calls that come with the framework, in the order in which a chat template is tried."""

# ruff: noqa: RUF001 (DeepSeek's marks have full-width bars)

from framework.contract.errors import InvalidRequestError, unknown_name
from framework.pipeline.tools.formats import ToolFormat
from framework.pipeline.tools.layouts import NAME, CallLayout, Literals, Tagged, loosely
from framework.pipeline.tools.scanner import SPACES
from framework.plugins.discovery import registered

_NAMED_OBJECT = '{"name": {quoted_name}, "arguments": {arguments}}'
_BLANK_LINE = "{newline}{newline}"
_MISTRAL_HEAD = rf"\[TOOL_CALLS\]{SPACES}(?:(?=[\[{{])|{NAME}(?:\[CALL_ID\]\w{{0,64}})?(?:\[ARGS\]|(?=\{{)))"
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"

HERMES = CallLayout(
    name="hermes",
    signs=("<tool_call>",),
    openers=("<tool_call>",),
    call=f"<tool_call>\n{_NAMED_OBJECT}\n</tool_call>",
    between="\n",
    head="<tool_call>",
    tail=loosely("</tool_call>"),
)


def _dsml(name: str, section: str, space: str) -> CallLayout:
    tag = f"｜DSML｜{space}"
    return CallLayout(
        name=name,
        signs=("｜DSML｜", rf"(?:｜DSML｜|['\"]){space}{section}>"),
        openers=(f"<{tag}{section}>",),
        lead=_BLANK_LINE,
        open=f"<{tag}{section}>\n",
        call=f'<{tag}invoke name="{{name}}">\n{{arguments}}\n',
        arguments=Tagged(
            open=f'<{tag}parameter name="{{key}}" string="{{is_string}}">',
            close=f"</{tag}parameter>",
            after="\n",
            end=f"{{newline}}</{tag}invoke>",
        ),
        close=f"</{tag}{section}>",
    )


LAYOUTS = (
    CallLayout(
        name="gpt-oss",
        signs=(r"<\|channel\|>", r"<\|message\|>"),
        openers=("<|start|>assistant",),
        call=" to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
        other_calls=(
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
            " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>{arguments}",
        ),
        parallel=False,
        head=r"<\|start\|>assistant.{0,64}?to=functions\.(?P<name>[^\s<]{1,256}+).{0,128}?<\|message\|>",
    ),
    CallLayout(
        name="muse",
        signs=("<atem:invoke",),
        openers=("<|start|>assistant",),
        call=(
            ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n'
            "{arguments}\n</atem:function_calls>"
        ),
        arguments=Tagged(
            open='<atem:parameter name="{key}">', close="</atem:parameter>", after="\n", end="</atem:invoke>"
        ),
        between="<|eom|><|start|>assistant",
        head=r"<\|start\|>assistant[^<]{0,300}"
        + loosely('<|message|><atem:function_calls><atem:invoke name="{name}">'),
    ),
    CallLayout(
        name="inkling",
        signs=(r"<\|content_invoke_tool_json\|>",),
        openers=("<|message_model|>",),
        call='{name}<|content_invoke_tool_json|>{"name":{quoted_name},"args":{arguments}}',
        arguments=Literals(compact=True),
        between="<|end_message|><|message_model|>",
        head=r"<\|message_model\|>[^<]{0,256}<\|content_invoke_tool_json\|>",
        tail="",
    ),
    CallLayout(
        name="gemma4",
        signs=(r"<\|tool_call>",),
        openers=("<|tool_call>",),
        call="<|tool_call>call:{name}{arguments}<tool_call|>",
        arguments=Literals(quote='<|"|>'),
    ),
    CallLayout(
        name="qwen-xml",
        signs=("<tool_call>", "<function="),
        openers=("<tool_call>", "<function="),  # Qwen3-Coder often leaves the outer tag out
        lead=_BLANK_LINE,
        call="<tool_call>\n<function={name}>\n{arguments}\n</tool_call>",
        arguments=Tagged(open="<parameter={key}>\n", close="\n</parameter>", after="\n", end="</function>"),
        between="\n",
        head="(?:<tool_call>)?" + loosely("<function={name}>"),
        tail=rf"{SPACES}(?:</tool_call>|(?=[^<\s]|<[^/]))",
    ),
    CallLayout(
        name="glm",
        signs=("<tool_call>", "<arg_key>"),
        openers=("<tool_call>",),
        lead="{newline}",
        call="<tool_call>{name}{newline}{arguments}",
        arguments=Tagged(
            open="<arg_key>{key}</arg_key>{newline}<arg_value>",
            close="</arg_value>",
            after="{newline}",
            end="</tool_call>",
        ),
        between="{newline}",
    ),
    CallLayout(
        name="smollm2",
        signs=(r"<tool_call>\[",),
        openers=("<tool_call>",),
        open="<tool_call>[{newline}",
        call=_NAMED_OBJECT,
        between=", ",
        close="{newline}]</tool_call>",
        head="<tool_call>",
        tail=loosely("</tool_call>"),
        empty=loosely("<tool_call>[ ]</tool_call>"),
    ),
    HERMES,
    CallLayout(
        name="llama3",
        signs=(r"<\|start_header_id\|>", "ipython"),
        openers=("<|python_tag|>",),
        call='{"name": {quoted_name}, "parameters": {arguments}}',
        parallel=False,
        head=rf"(?:<\|python_tag\|>)?{SPACES}(?=\{{)",
        tail="",
        again=rf"{SPACES};?{SPACES}(?=\{{)",
        unmarked=r'\{\s*("type":\s*"function"|"name":\s*"[^"]{0,256}",\s*"(parameters|arguments)")',
    ),
    CallLayout(
        name="mistral-v11",
        signs=(r"\[TOOL_CALLS\]", r"\[ARGS\]"),
        openers=("[TOOL_CALLS]",),
        call="[TOOL_CALLS]{name}[ARGS]{arguments}",
        other_calls=("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}",),  # version 11 writes an id, and 13 none
        head=_MISTRAL_HEAD,
    ),
    CallLayout(
        name="mistral",
        signs=(r"\[TOOL_CALLS\]",),
        openers=("[TOOL_CALLS]",),
        open="[TOOL_CALLS]{space}[",
        call=_NAMED_OBJECT,
        between=", ",
        close="]",
        head=_MISTRAL_HEAD,
        tail="",
    ),
    _dsml("deepseek-v4.1", "calls", " "),
    _dsml("deepseek-v4", "tool_calls", ""),
    _dsml("deepseek-v3.2", "function_calls", ""),
    CallLayout(
        name="deepseek-v3",
        signs=(_DEEPSEEK_CALLS[0], "```json"),
        openers=_DEEPSEEK_CALLS,
        lead=_BLANK_LINE,
        open=_DEEPSEEK_CALLS[0],
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
        between="\n",
        close="<｜tool▁calls▁end｜>",
        needs_tool_prompt=True,
    ),
    CallLayout(
        name="deepseek-v3.1",
        signs=(_DEEPSEEK_CALLS[0],),
        openers=_DEEPSEEK_CALLS,
        open=_DEEPSEEK_CALLS[0],
        call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
        close="<｜tool▁calls▁end｜>",
        needs_tool_prompt=True,
    ),
    CallLayout(
        name="kimi",
        signs=(r"<\|tool_calls_section_begin\|>",),
        openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        open="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        close="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
        head=(
            loosely("<|tool_call_begin|>")
            + rf"{SPACES}(?:functions\.)?(?P<name>[^<\s]{{1,256}}?)(?::\d{{1,9}})?"
            + loosely("<|tool_call_argument_begin|>")
        ),
    ),
    CallLayout(
        name="nemotron",
        signs=("<TOOLCALL>",),
        openers=("<TOOLCALL>",),
        lead=_BLANK_LINE,
        open="<TOOLCALL>[",
        call=_NAMED_OBJECT,
        between=", ",
        close="]</TOOLCALL>",
        head="",
        tail="",
    ),
    CallLayout(
        name="lfm2",
        signs=(r"<\|tool_(call|list)_start\|>|List of tools: \[",),
        openers=("<|tool_call_start|>",),
        open="<|tool_call_start|>[",
        call="{name}{arguments}",
        arguments=Literals(keywords=True),
        between=", ",
        close="]<|tool_call_end|>",
    ),
    CallLayout(
        name="olmo3",
        signs=("<function_calls>", "<functions>"),
        openers=("<function_calls>",),
        open="<function_calls>",
        call="{name}{arguments}",
        arguments=Literals(keywords=True),
        between="\n",
        close="</function_calls>",
    ),
)


def find_format(name: str | None, chat_template: str) -> ToolFormat | CallLayout | None:
    """The one that is named, or else the one that suits the template. Plugins' formats are tried first."""
    formats: list[ToolFormat | CallLayout] = [*registered("register_tool_formats", ToolFormat), *LAYOUTS]  # type: ignore[type-abstract]
    found = next((each for each in formats if (each.name == name if name else each.suits(chat_template))), None)
    if name and found is None:
        raise InvalidRequestError(unknown_name("tool_format", name, [each.name for each in formats]))
    return found
