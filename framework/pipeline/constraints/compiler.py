"""Compiles grammars for one model's tokens."""

import functools
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from framework.contract.errors import EngineError, InvalidRequestError, UnsupportedError
from framework.pipeline.background import on_deep_stack
from framework.pipeline.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 64
_KEPT_SECONDS = 1.0  # of compiling, in all; that is at most about 250 MB
_LIGHT_FUEL = 100_000  # a tenth of llguidance's default
_HEAVY_GRAMMAR = 1 << 16
_MOST_FORCED_BYTES = 1 << 15
_QUICK_SECONDS = 0.01
_MOST_SECONDS = 20
_MOST_OVERDUE = 2
# llguidance recurses along chains of rules or references, and a few thousand overflow an ordinary stack.
_SHORT_GRAMMAR = 4096
_DEEP_STACK_BYTES = 1 << 30
_MESSAGE_ENDS = 150  # a long message quotes the grammar in its middle


class Compiled(NamedTuple):
    """A grammar at its start. Nothing advances this matcher; each choice has a copy."""

    matcher: "LLMatcher"
    mask: bytes
    seconds: float  # that it took to compile
    problem: str | None  # why it cannot be enforced

    @property
    def is_slow(self) -> bool:
        return self.seconds > _QUICK_SECONDS


def explain(matcher: "LLMatcher") -> str:
    """Without the lines in which llguidance quotes the grammar and its own state."""
    lines = matcher.get_error().split("<state>")[0].splitlines()
    said = [line.strip() for line in lines if not line.lstrip().partition("|")[0].strip().isdigit()]
    text = " ".join(line for line in said if line.strip("^|~ ")).replace("<non-verbose/>", "").strip()
    text = re.sub("NoExtension(Bias)?", "no token of this model can come next", text)
    return text if len(text) <= 2 * _MESSAGE_ENDS else f"{text[:_MESSAGE_ENDS]}...{text[-_MESSAGE_ENDS:]}"


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self._tokens = _Tokens(vocabulary, eos_ids)
        # llguidance cannot be interrupted. These took too long, and each has a thread until its event is set.
        self._overdue: dict[str, threading.Event] = {}
        self._cache = _Cache()
        self._heavy = threading.Lock()

    def check(self, name: str, grammar: str) -> Callable[[], Compiled]:
        """Compiles on the caller's thread, and returns how to get the result on the engine's without holding it up.

        A queued request so keeps only a grammar that would be slow to compile again.
        """
        self._refuse_to_pile_up(grammar)
        compiled = self._compile(grammar)
        if compiled.problem is not None:
            raise InvalidRequestError(f"{name} cannot be enforced: {compiled.problem}")
        return (lambda: compiled) if compiled.is_slow else functools.partial(self._compile, grammar)

    def _compile(self, grammar: str) -> Compiled:
        """Most grammars need little fuel. The rest may take hundreds of megabytes each, so they take turns."""
        if (compiled := self._cache.get(grammar)) is not None:
            return compiled
        if len(grammar) < _HEAVY_GRAMMAR:
            compiled = _compile(self._tokens, self._overdue, grammar, _LIGHT_FUEL)
        if compiled is None or compiled.matcher.is_error():
            with self._heavy:
                compiled = self._cache.get(grammar) or _compile(self._tokens, self._overdue, grammar, None)
            compiled = compiled._replace(seconds=max(compiled.seconds, 2 * _QUICK_SECONDS))  # or the engine might wait
        if compiled.problem is None:
            self._cache.put(grammar, compiled)
        return compiled

    def _refuse_to_pile_up(self, grammar: str) -> None:
        for each, ended in self._overdue.copy().items():
            if ended.is_set():
                self._overdue.pop(each, None)
        if grammar in self._overdue:
            raise _too_slow()
        if len(self._overdue) >= _MOST_OVERDUE and len(grammar) >= _SHORT_GRAMMAR:
            raise EngineError("earlier constraints that took too long are still compiling; try this long one later")


class _Cache:
    """The grammars last used. llguidance does not report their memory, but it grows with the time taken to compile."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, Compiled] = OrderedDict()

    def get(self, grammar: str) -> Compiled | None:
        with self._lock:
            if grammar in self._kept:
                self._kept.move_to_end(grammar)
            return self._kept.get(grammar)

    def put(self, grammar: str, compiled: Compiled) -> None:
        dropped = []  # freed after the lock, which the engine's thread also takes
        with self._lock:
            self._kept[grammar] = compiled
            while len(self._kept) > 1 and (
                len(self._kept) > _KEPT_GRAMMARS or sum(each.seconds for each in self._kept.values()) > _KEPT_SECONDS
            ):
                dropped.append(self._kept.popitem(last=False))


class _Tokens:
    """Built on first use, from the very bytes that each token adds to a response's text."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self._vocabulary = vocabulary
        self._eos_ids = sorted(eos_ids)
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None

    def get(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self._eos_ids:
            raise UnsupportedError("a constraint ends with an EOS token, and this model names none")
        with self._lock:
            if self._built is None:
                vocabulary = self._vocabulary
                wrapper = _Wrapper(
                    is_tokenizer_wrapper=True,
                    tokens=vocabulary.pieces,
                    eos_token_id=self._eos_ids[0],
                    bos_token_id=None,
                    special_token_ids=sorted({*vocabulary.special_ids, *self._eos_ids}),
                    spell=vocabulary.spell,
                )
                self._built = LLTokenizer(wrapper, eos_token=self._eos_ids)  # type: ignore[arg-type]
            return self._built


class _Wrapper(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return list(self.spell(text))


def _too_slow() -> InvalidRequestError:
    return InvalidRequestError(f"the constraint took over {_MOST_SECONDS} s to compile; make it simpler")


def _compile(tokens: _Tokens, overdue: dict[str, threading.Event], grammar: str, fuel: int | None) -> Compiled:
    tokenizer, ended = tokens.get(), threading.Event()

    def work() -> Compiled:
        try:
            return _compile_here(tokenizer, grammar, fuel)
        finally:
            ended.set()

    try:
        return work() if len(grammar) < _SHORT_GRAMMAR else on_deep_stack(work, _DEEP_STACK_BYTES, _MOST_SECONDS)
    except TimeoutError:
        overdue[grammar] = ended
        raise _too_slow() from None


def _compile_here(tokenizer: "LLTokenizer", grammar: str, fuel: int | None) -> Compiled:
    from llguidance import LLMatcher, LLParserLimits

    start = time.thread_time()
    limits = LLParserLimits(initial_lexer_fuel=fuel, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    mask = matcher.compute_bitmask()
    # It keeps about 300 bytes for each byte that is forced, and a regex of 30 characters can force a billion.
    if len(forced := matcher.compute_ff_bytes()) > (most := max(_MOST_FORCED_BYTES, len(grammar))):
        return Compiled(matcher, mask, 0, f"it forces more than {most} bytes of text before any choice")
    if forced and (tokens := (probe := matcher.deep_copy()).compute_ff_tokens()) and not probe.consume_token(tokens[0]):
        matcher = probe  # forcing them took the last of its fuel, which would otherwise show only in mid-answer
    return Compiled(matcher, mask, time.thread_time() - start, explain(matcher) if matcher.is_error() else None)
