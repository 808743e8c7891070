"""Constrained output. No model writes these texts unasked, so an ignored constraint shows."""

import json
import re
from collections.abc import Callable
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.outcomes import Unobservable, expect
from framework.apps.conformance.subject import Subject, chat

_SAMPLES = 3
_ROOM = 64  # tokens: enough to spell each text byte by byte
_CODE = r"Q[0-9]{3}-(up|down)"
_SCHEMA = {
    "type": "object",
    "properties": {"qx": {"type": "integer", "minimum": 40, "maximum": 45}, "zed": {"enum": ["ebb", "flow"]}},
    "required": ["qx", "zed"],
    "additionalProperties": False,
}


@check("An answer that ends by itself under json_schema fits the schema, bounds included.", "json_schema")
def json_schema(subject: Subject) -> None:
    allowed = [{"qx": number, "zed": word} for number in range(40, 46) for word in ("ebb", "flow")]

    def fits(text: str) -> bool:
        try:
            return json.loads(text) in allowed
        except ValueError:
            return False

    _expect_all(subject, fits, json_schema=_SCHEMA)


@check("An answer under regex matches it whole.", "regex")
def regex(subject: Subject) -> None:
    _expect_all(subject, re.compile(_CODE).fullmatch, regex=_CODE)


@check("An answer under choices is one of them, taken as plain text.", "choices")
def choices(subject: Subject) -> None:
    texts = ["qx.z (ebb)", "zed|flow+"]
    _expect_all(subject, texts.__contains__, choices=texts)


@check("An answer under a GBNF grammar follows it.", "grammar")
def grammar(subject: Subject) -> None:
    rules = 'root ::= "Q" digit digit digit "-" ("up" | "down")\ndigit ::= [0-9]'
    _expect_all(subject, re.compile(_CODE).fullmatch, grammar=rules)


def _expect_all(subject: Subject, fits: Callable[[str], object], **constraint: Any) -> None:
    ((name, value),) = constraint.items()
    request = subject.prompts[0]
    if not subject.accepts(request, **constraint):  # a chat API may take a schema only with messages
        subject.ask(request := chat("Reply in JSON.") if subject.accepts(chat("Hi")) else request, **constraint)
    responses = subject.samples(request, _SAMPLES, max_tokens=_ROOM, split_reasoning=False, **constraint)
    for response in responses:
        choice, text = response.choices[0], response.text
        # Some servers let JSON hold any amount of whitespace.
        is_cut_json = name == "json_schema" and choice.finish_reason == "length" and text.lstrip()[:1] in ("", "{")
        if not (is_cut_json or (choice.message.reasoning_content and choice.finish_reason == "length")):
            expect(fits(text), f"{text!r} does not fit {name}={value!r}")
            expect(choice.finish_reason == "stop", f"{text!r} was complete, but ended with {choice.finish_reason!r}")
    if all(response.choices[0].finish_reason == "length" for response in responses):
        raise Unobservable(f"no answer ended within {_ROOM} tokens")
