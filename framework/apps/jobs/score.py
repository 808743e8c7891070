"""Log-likelihoods for a file's pairs, and perplexities for its texts."""

import asyncio
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.apps.jobs.engine_facts import EngineFacts
from framework.apps.jobs.long_text import tokenize_in_slices
from framework.apps.jobs.reading import read_rows
from framework.apps.jobs.row import Row, listed
from framework.apps.jobs.row_requests import REQUEST_FIELDS, RowRequests
from framework.apps.jobs.template import text_of
from framework.apps.jobs.windows import check_window, sliding_windows
from framework.contract.base import BaseInferEngine
from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.requests import RequestConfig
from framework.contract.responses import Score

DEFAULT_WINDOW = 4096  # or the model's context, if that is shorter

_WINDOWS_AT_ONCE = 4


@dataclass(kw_only=True)
class ScoreTask:
    source: Path
    field: str | None = None
    context_field: str = "context"
    continuation_field: str = "continuation"
    whole: bool = False
    window: int | None = None
    stride: int | None = None
    per_token: bool = False
    columns: Sequence[str] = (
        *("logprob", "is_greedy", "counts", "token_logprobs"),
        *("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte"),
    )
    has_texts: bool = False

    def __post_init__(self) -> None:
        self._requests = RowRequests(self.source.absolute().parent, None, None, None, False, ())
        if self.window is not None:
            check_window(self.window, self.stride or self.window // 2)

    def rows(self, source: Path) -> Iterator[Row]:
        return read_rows(source, [self.field] if self.field else [self.continuation_field, "text"], whole=self.whole)

    def settings(self) -> dict[str, Any]:
        names = ("field", "context_field", "continuation_field", "whole", "per_token")
        return {"command": "score", **{name: getattr(self, name) for name in names}}

    def inspect(self, row: Row) -> None:
        if self._is_pair(row):
            self._context(row)
        elif self.field is None and row.column_named("text") is None:
            raise InvalidRequestError(
                f"there is no {self.continuation_field} or text column (the row has {listed(row.columns)}); "
                "name a text with --field, or a pair with --context-field and --continuation-field"
            )
        else:
            row.require(self.field or "text")
            self.has_texts = True

    def start(self, engine: BaseInferEngine, recorded: Mapping[str, Any]) -> dict[str, Any]:
        self._engine: Any = engine
        if not hasattr(engine, "score_async"):
            raise UnsupportedError("this backend cannot score")
        if self.has_texts and getattr(getattr(engine, "model_text", None), "encoder_decoder", False):
            raise UnsupportedError("an encoder-decoder scores only pairs, so a text has no perplexity")
        is_steered = getattr(engine, "steered", False)  # any other scores through a prompt's logprobs
        facts = EngineFacts.of(engine, RequestConfig(prompt_logprobs=None if is_steered else 0, temperature=0))
        if self.window and facts.context and self.window > facts.context:
            raise InvalidRequestError(f"the window is {self.window}, but the model's context is {facts.context}")
        longest = facts.context - (not is_steered) if facts.context else DEFAULT_WINDOW  # a server writes one more
        self._window = self.window = self.window or min(longest, DEFAULT_WINDOW)
        self._stride = self.stride = self.stride or self._window // 2
        check_window(self._window, self._stride)
        return {"window": self._window, "stride": self._stride, "chat_template": facts.template_digest}

    async def answer(self, index: int, row: Row) -> dict[str, Any]:
        if not self._is_pair(row):
            return await self._perplexity(_scorable(row.require(self.field or "text")))
        context, continuation = self._context(row), _scorable(row.require(self.continuation_field))
        if isinstance(context, dict):
            context = await asyncio.to_thread(self._requests.request, context, row)
        (score,) = await self._engine.score_async([(context, continuation)])
        columns = {"logprob": score.logprob, "is_greedy": score.is_greedy}
        return columns | {"counts": _counts(continuation, len(score.tokens)), **self._tokens(self._entries(score))}

    async def _perplexity(self, text: str | list[int]) -> dict[str, Any]:
        ids = await asyncio.to_thread(tokenize_in_slices, text, self._engine.tokenize) if type(text) is str else text
        if not ids:
            raise InvalidRequestError("the text is empty")
        windows = sliding_windows(ids, self._window, self._stride)  # type: ignore[arg-type]
        logprob, entries = 0.0, []
        while some := list(itertools.islice(windows, _WINDOWS_AT_ONCE)):
            for score in await self._engine.score_async(some):
                logprob += score.logprob
                entries += self._entries(score)
        counts = _counts(text, len(ids))
        return {"logprob": logprob, "counts": counts, **perplexities(logprob, counts), **self._tokens(entries)}

    def _is_pair(self, row: Row) -> bool:
        return self.field is None and row.column_named(self.continuation_field) is not None

    def _context(self, row: Row) -> Any:
        """Text, ids, or the fields of a request."""
        if row.column_named(self.context_field) is None and any(map(row.column_named, self._requests.wanted)):
            return {name: value for name, value in self._requests.fields(row).items() if name in REQUEST_FIELDS}
        match row.require(self.context_field):
            case [{"role": _}, *_] as messages:
                return {"messages": messages, "adapter": row.get("adapter") or None}
            case str(text) if row.get("adapter"):
                return {"prompt": text, "adapter": row.get("adapter")}
            case list(ids) if row.get("adapter"):
                return {"prompt_token_ids": ids, "adapter": row.get("adapter")}
            case other:
                return _scorable(other)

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
