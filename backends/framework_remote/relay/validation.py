"""Validates an answer against its constraint, since servers ignore fields and keywords that they do not know."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import AsyncGenerator
from typing import Any

from framework import EngineError, InvalidRequestError
from framework.backend import PreparedRequest, Vocabulary, schema_problem, whole_grammar
from framework_remote.relay.constraints import Constraint, must_call
from framework_remote.relay.types import ChildRequest, OutputDelta

_KEPT_GRAMMARS = 64
_MOST_LINKS = 500  # llguidance recurses along a chain of rules or references, and a few thousand crash the process
_JSON_OPENERS = {"object": b"{", "array": b"[", "string": b'"'}
_ANY_OPENER = b'{["-0123456789tfn'


def require_enforceable(request: PreparedRequest) -> None:
    """What the native engine refuses is refused here too, before any work."""
    if request.reply.calling is not None or not must_call(request.source):
        _matcher_for(request)


def _matcher_for(request: PreparedRequest) -> Any:
    reply = dataclasses.replace(request.reply, thinking=None)
    return _compiled(whole_grammar(request.source, request.config, reply, lambda _: None))


@functools.lru_cache(_KEPT_GRAMMARS)
def _compiled(grammar: str) -> Any:
    """Over bytes, so it needs no tokenizer."""
    from llguidance import LLMatcher, LLTokenizer

    if _links(json.loads(grammar)["grammars"]) > _MOST_LINKS:
        raise InvalidRequestError(f"on this backend a constraint may have at most {_MOST_LINKS} rules and references")
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():
        lines = matcher.get_error().split("<state>")[0].splitlines()
        said = " ".join(line.strip() for line in lines if "|" not in line[:8])  # the rest quotes the grammar
        raise InvalidRequestError(f"the constraint cannot be enforced: {said[:300]}")
    return matcher


def _links(parts: list[dict[str, Any]]) -> int:
    """Each Lark rule has a line of its own."""
    return sum(part.get("lark_grammar", "").count("\n") + json.dumps(part).count("$ref") for part in parts)


class _Validator:
    """Servers space JSON and order its keys in their own ways, so it is judged whole. Other text is, as it comes."""

    def __init__(self, request: PreparedRequest, constraint: Constraint) -> None:
        self._name = "tool_choice" if must_call(request.source) else constraint.kind
        self._schema = constraint.value if constraint.kind == "json_schema" else None
        self._matcher = None if self._schema is not None else _matcher_for(request).deep_copy()
        self._text = bytearray()

    def push(self, data: bytes) -> None:
        self._text += data
        if self._matcher is not None:
            if data and not self._matcher.consume_tokens(list(data)):
                raise self._failure("it does not match")
        elif self._text[:64].lstrip()[:1] not in _JSON_OPENERS.get(str((self._schema or {}).get("type")), _ANY_OPENER):
            raise self._failure("it does not begin as that JSON would")

    def require_complete(self) -> None:
        if self._matcher is not None:
            problem = None if self._matcher.is_accepting() else "it ends too soon"
        else:
            try:
                problem = schema_problem(json.loads(self._text), self._schema or {})
            except (ValueError, RecursionError):
                problem = "it is not JSON"
        if problem:
            raise self._failure(problem)

    def _failure(self, problem: str) -> EngineError:
        text = self._text[-80:].decode(errors="replace")
        return EngineError(f"the server did not enforce {self._name}: {problem} (its answer so far ends {text!r})")


async def validated(
    deltas: AsyncGenerator[OutputDelta], child: ChildRequest, vocabulary: Vocabulary | None
) -> AsyncGenerator[OutputDelta]:
    request, config = child.request, child.request.config
    validator = child.constraint and _Validator(request, child.constraint)
    hidden = request.stop_ids | (vocabulary.special_ids if vocabulary and config.skip_special_tokens else frozenset())
    is_excused = False  # by a stop id of the request's own, a tool call or a refusal
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            if validator is not None:
                ids = [token.id for token in delta.tokens]
                validator.push(delta.text.encode(errors="replace"))
                if vocabulary is not None:
                    shown = (vocabulary.piece(each, vocabulary.mid_text) for each in ids if each not in hidden)
                    validator.push(b"".join(shown))
                is_excused |= bool({*ids} & {*config.stop_token_ids} or {"tool_calls", "refusal"} & {*delta.fields})
                if delta.finish == "stop" and not is_excused:
                    validator.require_complete()
            yield delta
