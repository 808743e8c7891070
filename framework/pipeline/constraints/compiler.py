"""Compiles grammars for one model's tokens."""

import functools
import re
import threading
import time
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from framework.contract.errors import EngineError, InvalidRequestError, UnsupportedError
from framework.pipeline.background import on_deep_stack
from framework.pipeline.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 64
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
    is_slow: bool


def explain(matcher: "LLMatcher") -> str:
    """Without the lines in which llguidance quotes the grammar and its own state."""
    lines = matcher.get_error().split("<state>")[0].splitlines()
    said = [line.strip() for line in lines if not line.lstrip().partition("|")[0].strip().isdigit()]
    text = " ".join(line for line in said if line.strip("^|~ ")).replace("<non-verbose/>", "").strip()
    text = re.sub("NoExtension(Bias)?", "no token of this model can come next", text)
    return text if len(text) <= 2 * _MESSAGE_ENDS else f"{text[:_MESSAGE_ENDS]}...{text[-_MESSAGE_ENDS:]}"


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        # llguidance cannot be interrupted. These took too long, and each has a thread until its event is set.
        self._overdue: dict[str, threading.Event] = {}
        compile_anew = functools.partial(_compile, _Tokens(vocabulary, eos_ids), self._overdue)
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(compile_anew)

    def check(self, name: str, grammar: str) -> Callable[[], Compiled]:
        """Compiles on the caller's thread, and returns how to get the result on the engine's without holding it up.

        A queued request so keeps only a grammar that would be slow to compile again.
        """
        self._refuse_to_pile_up(grammar)
        compiled = self._compile(grammar)
        if compiled.matcher.is_error():
            raise InvalidRequestError(f"{name} cannot be enforced: {explain(compiled.matcher)}")
        return (lambda: compiled) if compiled.is_slow else functools.partial(self._compile, grammar)

    def _refuse_to_pile_up(self, grammar: str) -> None:
        for each, ended in self._overdue.copy().items():
            if ended.is_set():
                self._overdue.pop(each, None)
        if grammar in self._overdue:
            raise _too_slow()
        if len(self._overdue) >= _MOST_OVERDUE and len(grammar) >= _SHORT_GRAMMAR:
            raise EngineError("earlier constraints that took too long are still compiling; try this long one later")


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


def _compile(tokens: _Tokens, overdue: dict[str, threading.Event], grammar: str) -> Compiled:
    tokenizer, ended = tokens.get(), threading.Event()

    def work() -> Compiled:
        try:
            return _compile_here(tokenizer, grammar)
        finally:
            ended.set()

    try:
        return work() if len(grammar) < _SHORT_GRAMMAR else on_deep_stack(work, _DEEP_STACK_BYTES, _MOST_SECONDS)
    except TimeoutError:
        overdue[grammar] = ended
        raise _too_slow() from None


def _compile_here(tokenizer: "LLTokenizer", grammar: str) -> Compiled:
    from llguidance import LLMatcher, LLParserLimits

    start = time.thread_time()
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    mask = matcher.compute_bitmask()
    return Compiled(matcher, mask, time.thread_time() - start > _QUICK_SECONDS)
