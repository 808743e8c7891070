"""Runs searches on a thread of their own, which lives only while there are some. The backend sees only their parts."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from framework.contract.errors import InferError, RequestCancelledError, engine_error
from framework.contract.responses import ChatCompletionResponse
from framework.pipeline.output.generation import Generation
from framework.pipeline.prepare.search_rules import is_search
from framework.pipeline.vocabulary import Vocabulary
from framework.runtime.search.strategies import Strategy, as_token, beam_search, best_of

Start: TypeAlias = Callable[[Sequence[Generation]], None]


class _Search:
    def __init__(self, parent: Generation, start: Start, vocabulary: Vocabulary, model: str) -> None:
        self.parent = parent
        self._start = start
        self._vocabulary = vocabulary
        self._model = model
        self._strategy = self._new_strategy()
        self._children: list[Generation] = []
        self._first: ChatCompletionResponse | None = None

    def advance(self, wake: Callable[[], object]) -> None:
        """Starts the next round if the last has ended. `wake` is called as each of its requests ends."""
        if error := next((child.error for child in self._children if child.error is not None), None):
            raise error
        if not all(child.done for child in self._children):
            return
        responses = [child.response() for child in self._children]
        self._first = self._first or next(iter(responses), None)
        if self._first and any(each.weight_version != self._first.weight_version for each in responses):
            self._strategy, self._first, responses = self._new_strategy(), None, []  # no answer mixes two models
        try:
            requests = self._strategy.send(responses) if responses else next(self._strategy)
        except StopIteration as end:
            self._take_prompt_facts()
            for index, tokens in enumerate(end.value):
                if all(self.parent.emit(index, token) for token in tokens):
                    self.parent.finish(index, "stop")
            return
        self._children = [Generation(request, self._vocabulary, self._model) for request in requests]
        self._start(self._children)
        for child in self._children:
            child.watch(wake)

    def cancel_children(self) -> None:
        for child in self._children:
            child.fail(RequestCancelledError("the request was cancelled"))

    def _new_strategy(self) -> Strategy:
        request = self.parent.request
        return beam_search(request, self._vocabulary) if request.config.num_beams > 1 else best_of(request)

    def _take_prompt_facts(self) -> None:
        assert self._first is not None
        self.parent.arrives_whole = True
        self.parent.cached_tokens = self._first.usage.prompt_tokens_details.cached_tokens
        self.parent.weight_version = self._first.weight_version
        self.parent.inexact += self._first.inexact
        if (entries := self._first.prompt_logprobs) is not None:
            self.parent.score_prompt([as_token(entry, entry.top_logprobs) for entry in entries if entry is not None])


class Searches:
    def __init__(self) -> None:
        self._live: set[_Search] = set()
        self._news: queue.SimpleQueue[_Search] = queue.SimpleQueue()  # safe to use from a finaliser
        self._lock = threading.RLock()
        self._held: list[_Search] | None = None  # those that have come during a pause
        self._pausing = threading.Lock()

    def start(self, generations: Sequence[Generation], start: Start, vocabulary: Vocabulary | None, model: str) -> None:
        """Passes the plain generations to `start`, and drives the others."""
        if plain := [each for each in generations if not is_search(each.request.config)]:
            start(plain)
        for generation in generations:
            if is_search(generation.request.config):
                assert vocabulary is not None, "only a backend that answers in ids may offer a search"
                self._add(_Search(generation, start, vocabulary, model))

    @contextlib.contextmanager
    def paused(self, waits: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """For a change to the model, which must not fall between rounds: searches end before it or begin after it.

        `waits` says no where the backend is paused, so that those left have not begun.
        """
        with self._pausing:
            try:
                with self._lock:
                    self._held, parents = [], [search.parent for search in self._live]
                for parent in parents if waits() else ():
                    parent.watch((ended := threading.Event()).set)
                    ended.wait()
                yield
            finally:
                with self._lock:
                    held, self._held = self._held or [], None
                for search in held:
                    self._add(search)

    def abort(self) -> None:
        with self._lock:
            parents = [search.parent for search in self._live]
        for parent in parents:
            parent.fail(RequestCancelledError("the request was aborted by a pause"))

    def _add(self, search: _Search) -> None:
        with self._lock:
            if self._held is not None:
                return self._held.append(search)
            if not self._live:
                self._news = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=(self._news,), name="framework-search", daemon=True).start()
            self._live.add(search)
            wake = functools.partial(self._news.put, search)
        search.parent.watch(search.cancel_children)
        search.parent.watch(wake)
        wake()

    def _serve(self, news: "queue.SimpleQueue[_Search]") -> None:
        while self._attend(news.get(), news):
            pass

    def _attend(self, search: _Search, news: "queue.SimpleQueue[_Search]") -> bool:
        """Says whether any search is left."""
        if not search.parent.done:
            try:
                search.advance(functools.partial(news.put, search))
            except Exception as error:
                search.parent.fail(error if isinstance(error, InferError) else engine_error("the search failed", error))
        if not search.parent.done:
            return True
        search.cancel_children()  # those that started while it was being cancelled
        with self._lock:
            self._live.discard(search)
            if not self._live:
                self._news = queue.SimpleQueue()  # old news would keep the engine alive
            return bool(self._live)
