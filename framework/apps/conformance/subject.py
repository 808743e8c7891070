"""The engine under test, as one check sees it. What it accepts and reports is found by trying."""

from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import Any, TypeVar, cast

from framework.apps.conformance.outcomes import Broken, Drift, NearTie, Unobservable, expect
from framework.apps.reporting.rounding import tolerance_for, widened
from framework.apps.reporting.traces import (
    LOGPROB_WISHES,
    PLAIN_SAMPLING,
    TracedToken,
    keys_of,
    shared_length,
    steps_of,
)
from framework.contract.errors import BatchError, InferError, InvalidRequestError, UnsupportedError
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.responses import ChatCompletionResponse, ChatCompletionStreamResponse
from framework.runtime.bare import BareEngine
from framework.runtime.engine import InferEngine

Fact = TypeVar("Fact")
Case = TypeVar("Case")

LENGTH = 24  # of an answer, in tokens

_OPENINGS = (
    "A lighthouse keeper wrote in the log that",
    "Once upon a time, there was a",
    "The recipe begins with flour, water and",
    "My favourite word is",
)


def chat(text: str) -> InferRequest:
    return InferRequest([{"role": "user", "content": text}])


def from_ids(token_ids: Sequence[int]) -> InferRequest:
    return InferRequest(prompt_token_ids=list(token_ids))


class Subject:
    def __init__(
        self, engine: InferEngine, tolerance: float | None, facts: dict[Hashable, Any], options: Set[str]
    ) -> None:
        self.engine = engine
        self.inexact: set[str] = set()  # those of the check's options that its responses listed
        self.abandoned = False  # the check ran out of time, and must not disturb the next
        self._tolerance = tolerance
        self._options = options
        self._facts = facts  # shared with the other checks

    def remember(self, name: Hashable, find: Callable[[], Fact]) -> Fact:
        if name not in self._facts:
            self._facts[name] = find()
        return cast("Fact", self._facts[name])

    def infer(self, requests: Sequence[Any], configs: Any, **keywords: Any) -> list[Any]:
        if self.abandoned:
            raise Unobservable("out of time")
        try:
            results = self.engine.infer(requests, configs, use_tqdm=False, **keywords)
        except BatchError as error:
            raise next((result for result in error.results if isinstance(result, InferError)), error) from None
        expect(len(results) == len(requests), f"{len(requests)} requests got {len(results)} results")
        for result in results:
            self.inexact |= self._options & set(getattr(result, "inexact", ()))
        return results

    def config(self, **fields: Any) -> RequestConfig:
        """Greedy and unpenalised, but for `fields`."""
        return RequestConfig(**{"max_tokens": LENGTH, **self._form[1], **fields})

    def ask(self, request: InferRequest, **fields: Any) -> ChatCompletionResponse:
        return cast("ChatCompletionResponse", self.infer([request], self.config(**fields))[0])

    def ask_all(self, requests: Sequence[InferRequest], **fields: Any) -> list[ChatCompletionResponse]:
        return self.infer(requests, self.config(**fields))

    def stream(self, request: InferRequest, **fields: Any) -> Any:
        (chunks,) = self.infer([request], self.config(stream=True, **fields))
        expect(not isinstance(chunks, ChatCompletionResponse), "stream=True gave a whole response")
        return chunks

    def chunks(self, request: InferRequest, **fields: Any) -> list[ChatCompletionStreamResponse]:
        return list(self.stream(request, **fields))

    def samples(self, request: InferRequest, count: int, **fields: Any) -> list[ChatCompletionResponse]:
        """Seeded where the engine allows, so that the kit's own verdict repeats."""
        fields = {"temperature": 1.0, **fields}
        configs = [self.config(**self.seeded(seed), **fields) for seed in range(1, count + 1)]
        return self.infer([request] * count, configs)

    def seeded(self, seed: int) -> dict[str, int]:
        return {"seed": seed} if self.accepts(seed=1, temperature=1.0) else {}

    def accepts(self, request: InferRequest | None = None, **fields: Any) -> bool:
        asked = request or self.prompts[0]
        return self.remember(repr((asked, fields)), lambda: self._takes(asked, self.config(max_tokens=1, **fields)))

    def prompt(self, text: str) -> InferRequest:
        """Raw text where the engine takes it, since it is short and leaves the next token open."""
        return InferRequest(prompt=text) if self._form[0] else chat(f"Continue this text at length: {text}")

    @property
    def prompts(self) -> list[InferRequest]:
        return [self.prompt(text) for text in _OPENINGS]

    @property
    def with_candidates(self) -> dict[str, Any]:
        """The fields that ask for as much about each token as the engine tells."""
        return next((wish for wish in LOGPROB_WISHES if self.accepts(**wish)), {})

    @property
    def has_candidates(self) -> bool:
        return any(len(step.top) > 1 for step in steps_of(self.first_token(self.prompts[0])))

    @property
    def takes_ids(self) -> bool:
        response = self.first_token(self.prompts[0])
        prompt = response.prompt_token_ids
        return bool(prompt and response.choices[0].token_ids and self.accepts(from_ids(prompt)))

    @property
    def tokenizer(self) -> InferEngine | None:
        """The engine, if it can turn text into ids and back."""

        def find() -> InferEngine | None:
            try:
                self.engine.detokenize(self.engine.tokenize("a"))
            except UnsupportedError:
                return None
            return self.engine

        return self.remember("tokenizer", find)

    def require_full(self, feature: str) -> None:
        """For a check that, on a bare engine, would test only its wrapper."""
        if isinstance(self.engine, BareEngine):
            raise Unobservable(f"only an InferEngine has {feature}")

    @property
    def tolerance(self) -> float:
        def find() -> float:
            steps = (step for request in self.prompts for step in steps_of(self.first_token(request)))
            return widened(tolerance_for(None, self.engine), steps)

        return self.remember("tolerance", find) if self._tolerance is None else self._tolerance

    @property
    def repeats_exactly(self) -> bool:
        return self.engine.info.batch_invariant

    @property
    def slack(self) -> float:
        """How far a logprob may move between two runs over the same tokens."""
        return 0.0 if self.repeats_exactly else self.tolerance

    def first_token(self, request: InferRequest) -> ChatCompletionResponse:
        return self._reference(request, 1)

    def baseline(self, request: InferRequest) -> ChatCompletionResponse:
        """The request's answer when run alone, which other runs must repeat."""
        if "temperature" not in self._form[1] and not self._repeats(request):
            raise Unobservable("the engine has no greedy mode, and its answers do not repeat")
        return self._reference(request, LENGTH)

    def expect_same_path(self, baseline: ChatCompletionResponse, token_ids: Sequence[int] | None, what: str) -> None:
        """Another greedy run, which may be shorter, chose the baseline's tokens."""
        expected = baseline.choices[0].token_ids
        if not (expected and token_ids):
            return
        at = shared_length(expected, token_ids)
        if at == min(len(expected), len(token_ids)):
            return
        step = steps_of(baseline)[at]
        problem = f"{what}: token {at} was {token_ids[at]}, where the same request alone gave {expected[at]}"
        expect(not self.repeats_exactly, problem)
        if step.logprob is None or not step.top:
            raise Drift(problem)
        expect(step.logprob - step.top.get(token_ids[at], step.floor) <= 2 * self.tolerance, problem)
        raise NearTie("rounding changes this engine's answers from run to run")

    def expect_text(
        self, baseline: ChatCompletionResponse, token_ids: Sequence[int] | None, text: str, expected: str, what: str
    ) -> None:
        self.expect_same_path(baseline, token_ids, what)
        if text != expected:
            has_ids = token_ids and baseline.choices[0].token_ids
            raise (Broken if has_ids else Drift)(f"{what}: the text was {text!r}, not {expected!r}")

    def expect_same(self, baseline: ChatCompletionResponse, response: ChatCompletionResponse, what: str) -> None:
        self.expect_text(baseline, response.choices[0].token_ids, response.text, baseline.text, what)

    def on_a_steady_prompt(self, test: Callable[[InferRequest, ChatCompletionResponse], None]) -> None:
        """Runs `test` on a prompt and its baseline, and moves to the next prompt if rounding may have spoilt it."""
        reasons: list[Exception] = []
        for request in self.prompts:
            try:
                return test(request, self.baseline(request))
            except (Drift, Unobservable) as reason:
                reasons.append(reason)
        drifts = [reason for reason in reasons if isinstance(reason, Drift)]
        if len(drifts) < 2:
            raise Unobservable(str(reasons[0]))
        self.require_repeats()
        raise drifts[0]

    def require_repeats(self) -> None:
        """A mismatch that no logprobs explain is a fault only on an engine whose plain answers repeat."""
        if not all(map(self._repeats, self.prompts)):
            raise Unobservable("the engine's greedy answers change from run to run")

    def for_each(self, cases: Iterable[Case], test: Callable[[Case], None]) -> None:
        """Tests every case, so that one which is listed as inexact does not excuse another which is not."""
        excused = []
        for case in cases:
            self.inexact = set()
            try:
                test(case)
            except Broken as reason:
                if not self.inexact:
                    raise
                excused.append((reason, self.inexact))
        if excused:
            first_reason, self.inexact = excused[0]
            raise first_reason

    def replayed_steps(self, response: ChatCompletionResponse) -> list[TracedToken | None]:
        """What a plain request makes of each prefix of the answer, given as ids; None where it is refused."""
        prompt, written = response.prompt_token_ids, response.choices[0].token_ids
        if not (self.takes_ids and prompt and written):
            return []
        prefixes = [from_ids([*prompt, *written[:end]]) for end in range(len(written))]
        config = self.config(max_tokens=1, **self.with_candidates)
        try:
            replies = self.infer(prefixes, config)
        except UnsupportedError:  # a server that takes only text cannot be given every sequence of ids
            replies = [self.infer([each], config)[0] if self._takes(each, config) else None for each in prefixes]
        return [steps[0] if reply and (steps := steps_of(reply)) else None for reply in replies]

    def plain_steps(self, request: InferRequest, response: ChatCompletionResponse) -> Sequence[TracedToken | None]:
        """The same, or with no ids the baseline's steps, up to where the answer leaves it."""
        steps = steps_of(self.baseline(request))
        return self.replayed_steps(response) or steps[: shared_length(keys_of(steps), keys_of(steps_of(response))) + 1]

    def _repeats(self, request: InferRequest) -> bool:
        return self.ask(request).text == self._reference(request, LENGTH).text

    def _reference(self, request: InferRequest, length: int) -> ChatCompletionResponse:
        key = (repr(request), length)
        response = self.remember(key, lambda: self.ask(request, max_tokens=length, **self.with_candidates))
        self.inexact |= self._options & set(response.inexact)
        return response

    @property
    def _form(self) -> tuple[bool, dict[str, Any]]:
        """Whether the engine takes raw text, and which plain values it takes. Sending those shuts out its defaults."""

        def find() -> tuple[bool, dict[str, Any]]:
            request = InferRequest(prompt=_OPENINGS[0])
            try:
                self.infer([request], RequestConfig(max_tokens=1))
            except InferError:  # a chat server may answer with anything from 400 to 501
                request = chat(_OPENINGS[0])
                self.infer([request], RequestConfig(max_tokens=1))
            plain = {name: value for name, value in PLAIN_SAMPLING.items() if self._takes(request, {name: value})}
            return request.prompt is not None, plain

        return self.remember("form", find)

    def _takes(self, request: InferRequest, fields: RequestConfig | dict[str, Any]) -> bool:
        listed = set(self.inexact)  # a question is no part of the check, and excuses nothing
        try:
            self.infer([request], RequestConfig(**{**dict(fields), "max_tokens": 1}))
        except (UnsupportedError, InvalidRequestError):
            return False
        finally:
            self.inexact = listed
        return True
