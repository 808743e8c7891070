"""The grammar of a reply's tool calls, in the model's own format."""

import re

from framework.pipeline.constraints.arguments import arguments_rule
from framework.pipeline.constraints.lark import ANY_TEXT, LarkBuilder, Lexeme, pattern, text_without
from framework.pipeline.output.channels import Channels
from framework.pipeline.tools.calls import Calling
from framework.pipeline.tools.layouts import CallLayout, as_json

_ANY_ARGUMENTS = {"type": "object"}
_CALL_ID = Lexeme("/[a-zA-Z0-9]{9}/")
_CALL_INDEX = Lexeme("/[0-9]{1,4}/")
_JSON_TOKEN = re.compile(r'\{quoted_name\}|"\w+"|[:,] |.')


class CallGrammar:
    """The arguments of a tool that is not strict are any object."""

    def __init__(self, lark: LarkBuilder, layout: CallLayout, calling: Calling) -> None:
        self._lark, self._layout = lark, layout
        self._parallel = calling.parallel and layout.parallel
        schemas = {name: each if name in calling.strict else _ANY_ARGUMENTS for name, each in calling.schemas.items()}
        self._arguments = {
            name: lark.rule(arguments_rule(lark, layout.arguments, schema, f"tool{number}"))
            for number, (name, schema) in enumerate(schemas.items())
        }

    def forced(self, *, beside_json: bool = False) -> str:
        """`beside_json` says that the reply may be a JSON answer instead."""
        lark, layout = self._lark, self._layout
        series = self._series(as_json_tokens=beside_json and layout.unmarked is not None)
        return f"{lark.markup(layout.lead)} {lark.markup(layout.open)} {series} {lark.markup(layout.close)}"

    def among_text(self, channels: Channels | None) -> str:
        """Any text, in which each call that begins is held to its schema."""
        lark, layout = self._lark, self._layout
        if channels is not None:
            text, (end, *_) = text_without(*channels.ends), channels.ends
            preamble = lark.markup(f"{channels.preamble}{{text}}{end}{channels.start}", text=text)
            answer = lark.markup(f"{channels.answer}{{text}}", text=text)
            return f"(({preamble})? {self.forced()} | {answer}) {lark.optional(channels.last_end)}"
        free, opener = text_without(*layout.openers), layout.openers[0]
        to_opener = lark.markup("{text}" + opener, text=free)
        if layout.unmarked is not None:
            free = Lexeme(f"{free.expression} & ~(/\\s*/ {pattern(layout.unmarked)} {ANY_TEXT})")
            to_opener = lark.markup("{text}" + opener, text=free)
            return f"({to_opener} | /\\s+/)? {self.forced()} | {lark.markup('{text}', text=free)}"
        if layout.open:
            calls = f"{lark.markup(layout.open.removeprefix(opener))} {self._series()} {lark.markup(layout.close)}"
        else:
            calls = self._call(without=opener)
        return f"({to_opener} {calls}){'*' if self._parallel else '?'} {lark.markup('{text}', text=free)}"

    def _series(self, *, as_json_tokens: bool = False) -> str:
        call = self._call(as_json_tokens=as_json_tokens)
        return f"{call} ({self._lark.markup(self._layout.between)} {call})*" if self._parallel else call

    def _call(self, without: str = "", *, as_json_tokens: bool = False) -> str:
        """The lexer takes nothing back, so a head that begins as an answer may must be cut where JSON's is."""
        lark, rules = self._lark, []
        for spelling in (self._layout.call, *self._layout.other_calls):
            before, _, after = spelling.removeprefix(without).partition("{arguments}")
            pieces = _JSON_TOKEN.findall(before) if as_json_tokens else [before]
            for name, arguments in self._arguments.items():
                head = " ".join(
                    lark.markup(piece, name=name, quoted_name=as_json(name), id=_CALL_ID, index=_CALL_INDEX)
                    for piece in pieces
                )
                rules.append(f"{head} {arguments} {lark.markup(after)}")
        return lark.rule(" | ".join(rules))
