"""Log-likelihoods for a file's pairs, and perplexities for its texts."""

import asyncio
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from framework.apps.jobs.cells import as_messages, as_token_ids
from framework.apps.jobs.engine_facts import EngineFacts
from framework.apps.jobs.long_text import tokenize_in_slices
from framework.apps.jobs.record import Difference
from framework.apps.jobs.row import AmbiguousRowError, Row, listed, usual_names
from framework.apps.jobs.row_requests import CONFIG_FIELDS, PROMPT_FORMS, REQUEST_FIELDS, RowRequests
from framework.apps.jobs.same_engine import ModelWatch
from framework.apps.jobs.source import Source
from framework.apps.jobs.template import text_of
from framework.apps.jobs.windows import check_window, sliding_windows
from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.responses import Score
from framework.runtime.engine import InferEngine

DEFAULT_WINDOW = 4096  # or the model's context, if that is shorter

_WINDOWS_AT_ONCE = 4


@dataclass(kw_only=True)
class ScoreTask:
    columns: ClassVar[Sequence[str]] = (
        *("logprob", "is_greedy", "counts", "token_logprobs"),
        *("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte"),
    )

    source: Source
    field: str | None = None
    context_field: str = "context"
    continuation_field: str = "continuation"
    whole: bool = False
    window: int | None = None
    stride: int | None = None
    per_token: bool = False
    keep: Collection[str] = ()
    has_texts: bool = False

    def __post_init__(self) -> None:
        self._wanted = [self.field] if self.field else [self.continuation_field, "text"]
        data = [*usual_names(self.keep), *self._wanted, self.context_field, *CONFIG_FIELDS]
        self._requests = RowRequests(self.source.folder, None, None, None, False, data)
        self._holds_ids = functools.cache(self._every_cell_holds_ids)
        if self.window is not None:
            check_window(self.window, self.stride or self.window // 2)

    def rows(self) -> Iterator[Row]:
        return self.source.rows(self._wanted, whole=self.whole)

    def settings(self) -> dict[str, Any]:
        names = ("field", "context_field", "continuation_field", "whole", "per_token")
        return {"command": "score", **{name: getattr(self, name) for name in names}, "keep": usual_names(self.keep)}

    def inspect(self, row: Row, answered: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._is_pair(row):
            context, continuation = self._context(row), self._value(row, self.continuation_field)
            if row.is_untyped and context.get("prompt") and isinstance(continuation, list):
                raise AmbiguousRowError(
                    "the context is text, and every continuation reads both as text and as token ids; "
                    "save the rows as JSON Lines, which tells the two apart"
                )
            return context
        if self.field is None and row.column_named("text") is None:
            raise InvalidRequestError(
                f"there is no {self.continuation_field} or text column (the row has {listed(row.columns)}); "
                "name a text with --field, or a pair with --context-field and --continuation-field"
            )
        self._value(row, self.field or "text")
        self.has_texts = True
        return self._text_fields(row)

    def start(self, engine: InferEngine, recorded: Mapping[str, Any], watch: ModelWatch) -> dict[str, Any]:
        self._engine, self._watch = engine, watch
        engine.score([])  # raises if the engine cannot score at all
        if self.has_texts and engine.model_text and engine.model_text.encoder_decoder:
            raise UnsupportedError("an encoder-decoder scores only pairs, so a text has no perplexity")
        is_steered = engine.steered  # any other scores through a prompt's logprobs
        facts = EngineFacts.of(engine, RequestConfig(prompt_logprobs=None if is_steered else 0, temperature=0))
        if self.window and facts.context and self.window > facts.context:
            raise InvalidRequestError(f"the window is {self.window}, but the model's context is {facts.context}")
        longest = facts.context - (not is_steered) if facts.context else DEFAULT_WINDOW  # a server writes one more
        self._window = self.window = self.window or min(longest, DEFAULT_WINDOW)
        self._stride = self.stride = self.stride or self._window // 2
        self._prefix = self._window_prefix() if self.has_texts else []
        check_window(self._window, self._stride, self._prefix)
        return {"window": self._window, "stride": self._stride, "chat_template": facts.template_digest}

    def changes_no_answer(self, difference: Difference) -> bool:
        return False

    async def answer(self, index: int, row: Row) -> dict[str, Any]:
        if not self._is_pair(row):
            return await self._perplexity(_scorable(self._value(row, self.field or "text")), self._text_fields(row))
        fields, continuation = self._context(row), _scorable(self._value(row, self.continuation_field))
        score = await self._score_pair(
            fields, await asyncio.to_thread(self._requests.request, fields, row), continuation
        )
        self._watch.check(fields.get("adapter"), score.weight_version)
        columns = {"logprob": score.logprob, "is_greedy": score.is_greedy}
        return columns | {"counts": _counts(continuation, len(score.tokens)), **self._tokens(self._entries(score))}

    async def _score_pair(self, fields: Mapping[str, Any], context: InferRequest, continuation: Any) -> Score:
        (score,) = await self._scores([(context, continuation)])
        return score

    async def _scores(self, pairs: Sequence[Any]) -> list[Score]:
        """Raises a pair's own error, since a job stops on some kinds, which a BatchError would hide."""
        scores = await self._engine.score_async(pairs, return_exceptions=True)
        for error in (each for each in scores if isinstance(each, Exception)):
            raise error
        return scores

    async def _perplexity(self, text: str | list[int], fields: Mapping[str, Any]) -> dict[str, Any]:
        ids = (
            await asyncio.to_thread(tokenize_in_slices, text, self._engine.tokenize) if isinstance(text, str) else text
        )
        if self._prefix and list(ids[: len(self._prefix)]) == self._prefix:  # it brings its own BOS
            ids = ids[len(self._prefix) :]
        if not ids:
            raise InvalidRequestError("the text is empty")
        windows = sliding_windows(ids, self._window, self._stride, self._prefix)
        logprob, entries = 0.0, []
        while some := list(itertools.islice(windows, _WINDOWS_AT_ONCE)):
            pairs = [(InferRequest(prompt_token_ids=context, **fields), rest) for context, rest in some]
            for score in await self._scores(pairs):
                self._watch.check(fields.get("adapter"), score.weight_version)
                logprob += score.logprob
                entries += self._entries(score)
        counts = _counts(text, len(ids))
        return {"logprob": logprob, "counts": counts, **perplexities(logprob, counts), **self._tokens(entries)}

    def _window_prefix(self) -> list[int]:
        """What the tokenizer puts before any text, such as a BOS. A model that never saw a text without it needs it."""
        framed, (first, *_) = self._engine.tokenize(InferRequest(prompt="a")), self._engine.tokenize("a")
        return framed[: framed.index(first)] if first in framed else []

    def _is_pair(self, row: Row) -> bool:
        return self.field is None and row.column_named(self.continuation_field) is not None

    def _beside_the_prompt(self, row: Row) -> dict[str, Any]:
        return {name: value for name, value in self._requests.column_fields(row).items() if name not in PROMPT_FORMS}

    def _text_fields(self, row: Row) -> dict[str, Any]:
        fields = {name: value for name, value in self._beside_the_prompt(row).items() if value not in ([], {})}
        for name in sorted(fields.keys() - {"adapter", "cache_salt"}):
            raise InvalidRequestError(
                f"a text is scored alone, so it cannot have {name}; give a context and a continuation, or take the "
                f"column as data with --keep {name}"
            )
        return fields

    def _context(self, row: Row) -> dict[str, Any]:
        """The fields of its request."""
        if row.column_named(self.context_field) is None and any(map(row.column_named, PROMPT_FORMS)):
            return {name: value for name, value in self._requests.fields(row).items() if name in REQUEST_FIELDS}
        match self._value(row, self.context_field):
            case [{"role": _}, *_] as messages:
                return self._beside_the_prompt(row) | {"messages": messages}
            case other:
                form = "prompt_token_ids" if isinstance(other, list) else "prompt"
                return self._beside_the_prompt(row) | {form: _scorable(other)}

    def _value(self, row: Row, name: str) -> Any:
        value = row.require(name)
        if not row.is_untyped:
            return value
        if (ids := as_token_ids(value)) and self._holds_ids(name):
            return ids
        return [] if value == "[]" and self._holds_ids(name) else as_messages(value)

    def _every_cell_holds_ids(self, name: str) -> bool:
        """One "[1]" in a column of texts is a text."""
        cells = (row.get(name) for row in self.rows())
        return all(as_token_ids(cell) for cell in cells if cell not in (None, "", "[]"))

    def _entries(self, score: Score) -> list[dict[str, Any]]:
        tokens = score.tokens if self.per_token else ()
        return [{"token": each.token, "token_id": each.token_id, "logprob": each.logprob} for each in tokens]

    def _tokens(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return {"token_logprobs": entries} if self.per_token else {}


def _scorable(value: object) -> str | list[int]:
    if isinstance(value, list) and all(type(each) is int for each in value):
        return value
    if isinstance(value, list | dict):
        raise InvalidRequestError(f"expected text or token ids, not {value!r:.60}")
    return text_of(value)


def _counts(text: str | list[int], tokens: int) -> dict[str, int]:
    if not isinstance(text, str):
        return {"tokens": tokens}
    return {"tokens": tokens, "words": len(text.split()), "bytes": len(text.encode())}


def perplexities(logprob: float, counts: Mapping[str, int]) -> dict[str, float | None]:
    """None where there is nothing to count, or the figure is beyond a float."""

    def per(unit: str) -> float | None:
        return math.exp(-logprob / counts[unit]) if counts.get(unit) and -logprob / counts[unit] < 700 else None

    return {
        "perplexity": per("tokens"),
        "word_perplexity": per("words"),
        "byte_perplexity": per("bytes"),
        "bits_per_byte": -logprob / counts["bytes"] / math.log(2) if counts.get("bytes") else None,
    }


def totals(lines: Iterable[Mapping[str, Any]], prefix: str) -> dict[str, float | None]:
    """Over every scored row: the summed logprob and counts, and the perplexities that follow from the sums."""
    logprob, counts = 0.0, {"tokens": 0, "words": 0, "bytes": 0}
    for line in lines:
        if line.get(prefix + "logprob") is not None:
            own = line[prefix + "counts"]
            logprob += line[prefix + "logprob"]
            counts = {unit: count + own[unit] for unit, count in counts.items() if unit in own}
    return {"logprob": logprob, **counts, **perplexities(logprob, counts)}
