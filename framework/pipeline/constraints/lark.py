"""Builds one llguidance grammar from Lark rules, JSON schemas and a model's markup."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from framework.contract.errors import InvalidRequestError
from framework.contract.requests import MAX_GRAMMAR_LENGTH
from framework.pipeline.schemas.enforceable import as_json, for_llguidance
from framework.pipeline.tools.layouts import PLACEHOLDER
from framework.pipeline.tools.marks import split_at_marks

ANY_TEXT = "/(?s:.*)/"
_OPTIONAL = {"newline": '"\\n"?', "space": '" "?'}


class Lexeme(NamedTuple):
    """Part of a terminal, in Lark."""

    expression: str


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(expression: str) -> str:
    from llguidance import regex_to_lark

    # With no quote inside it, a pattern cannot be taken for the start of a literal.
    unquoted = re.sub(r'\\?"|(\\.)', lambda found: found[1] or r"\x22", expression)
    return f"/{regex_to_lark(unquoted, 'dw')}/"


def text_without(*marks: str, body: str = ANY_TEXT) -> Lexeme:
    return Lexeme(f"({body}) & ~({ANY_TEXT} ({' | '.join(map(literal, marks))}) {ANY_TEXT})")


class LarkBuilder:
    def __init__(self, special_id: Callable[[str], int | None], salt: str | None = None) -> None:
        """Compiled grammars are kept by their text, so `salt` is part of it."""
        self._special_id = special_id
        self._splits: dict[str, list[str | int]] = {}
        self._parts: dict[str, dict[str, Any]] = {}
        self._names: dict[str, str] = {}
        self._lines = [f"// {hashlib.sha256(ascii(salt).encode()).hexdigest()}"] if salt else []
        self._size = 0

    def embed(self, value: Any) -> str:
        """A text, a special token or a JSON schema, as a plugin's format gives them."""
        if not isinstance(value, str):
            return self.part({"json_schema": for_llguidance(value)})
        return literal(value) if (token := self._special_id(value)) is None else f"<[{token}]>"

    def part(self, grammar: dict[str, Any]) -> str:
        self._count(key := as_json(grammar))  # repeats too, since each took work to make
        if key not in self._parts:
            self._parts[key] = {"name": f"part{len(self._parts)}", **grammar}
        return f"@{self._parts[key]['name']}"

    def rule(self, body: str, prefix: str = "r") -> str:
        if (key := f"{prefix}: {body}") not in self._names:
            self._names[key] = name = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body.strip() or literal('')}")
        self._count(body)
        return self._names[key]

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {self.rule(body)}")

    def markup(self, text: str, /, **values: str | Lexeme) -> str:
        """Special tokens in `text` are those tokens, and the `values` of its placeholders are always plain text.

        Each stretch of plain text is one terminal, since the lexer never takes back what it has matched.
        """
        items: list[str] = []
        run: list[str] = []
        for piece in (*self._pieces(text, values), None):
            if isinstance(piece, Lexeme):
                run.append(piece.expression)
                continue
            if run:
                items.append(self.rule(" ".join(run), "T"))
            run = []
            items += [piece] if piece else []
        return " ".join(items)

    def optional(self, text: str) -> str:
        return f"({self.markup(text)})?" if text else ""

    def _pieces(self, text: str, values: dict[str, str | Lexeme]) -> Iterator[str | Lexeme]:
        for index, part in enumerate(PLACEHOLDER.split(text)):
            if index % 2 and part in _OPTIONAL:
                yield _OPTIONAL[part]
            elif index % 2:
                value = values[part]
                yield Lexeme(literal(value) if isinstance(value, str) else f"({value.expression})")
            else:
                if part not in self._splits:
                    self._splits[part] = split_at_marks(part, self._special_id)
                yield from (
                    Lexeme(literal(each)) if isinstance(each, str) else f"<[{each}]>" for each in self._splits[part]
                )

    def _count(self, text: str) -> None:
        self._size += len(text)
        if self._size > 2 * MAX_GRAMMAR_LENGTH:
            raise InvalidRequestError(f"the constraint has over {2 * MAX_GRAMMAR_LENGTH} bytes, which is the limit")

    def grammar(self, start: str) -> str:
        top = "\n".join([f"start: {start}", *self._lines])
        return as_json({"grammars": [{"lark_grammar": top}, *self._parts.values()]})
