"""The same prompts through two engines."""

import itertools
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import cast

from framework.apps.comparison.contender import Contender, settle_config
from framework.apps.comparison.diagnosis import diagnose
from framework.apps.comparison.margins import margin
from framework.apps.comparison.report import Comparison
from framework.apps.comparison.results import (
    VERDICTS,
    ComparedAnswer,
    ComparedToken,
    Divergence,
    PromptComparison,
    Verdict,
)
from framework.apps.comparison.runs import Pair, Run, complete_logprobs
from framework.apps.reporting.display import shortened
from framework.apps.reporting.records import EngineSummary
from framework.apps.reporting.rounding import tolerance_for, widened
from framework.contract.base import BaseInferEngine
from framework.contract.errors import InferError, InvalidRequestError, one_line, unknown_name
from framework.contract.requests import ConfigLike, InferRequest, RequestLike, require_list
from framework.pipeline.prepare.prompts import to_request
from framework.runtime.bare import as_engine

MAX_PROMPTS = 1000
_PROMPTS_AT_ONCE = 16
_PROMPT_SHOWN = 2000  # characters


def compare(
    a: BaseInferEngine,
    b: BaseInferEngine,
    requests: Iterable[RequestLike],
    config: ConfigLike = None,
    config_b: ConfigLike = None,
    *,
    tolerance: float | None = None,
    accept: Iterable[str] = ("identical", "rounding"),
    use_tqdm: bool = False,
) -> Comparison:
    """Runs each request on both engines, which may be one. `config_b`, if given, replaces `config` on the second."""
    a, b = as_engine(a), as_engine(b)
    accepted, allowed = checked_verdicts(accept), tolerance_for(tolerance, a, b)
    configs = settle_config(config), settle_config(config if config_b is None else config_b)
    given = checked_requests(requests)
    sides = Contender("A", a, configs[0], given), Contender("B", b, configs[1], given)

    from tqdm.auto import tqdm  # slow to import inside IPython

    prompts: list[PromptComparison] = []
    with tqdm(total=len(given), unit="prompt", dynamic_ncols=True, disable=not use_tqdm) as bar:
        for start in range(0, len(given), _PROMPTS_AT_ONCE):
            some = given[start : start + _PROMPTS_AT_ONCE]
            pairs = _scored_pairs(*sides, some)
            if tolerance is None and start == 0:
                runs = [run for pair in pairs if isinstance(pair, Pair) for run in pair.runs]
                for side in sides:
                    allowed = widened(allowed, (step for run in runs if run.side is side for step in run.steps))
            prompts += [_describe(request, pair, allowed) for request, pair in zip(some, pairs, strict=True)]
            bar.update(len(some))
    return Comparison(a=EngineSummary.of(a), b=EngineSummary.of(b), tolerance=allowed, accept=accepted, prompts=prompts)


def checked_verdicts(names: Iterable[str]) -> list[Verdict]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in VERDICTS:
            raise InvalidRequestError(unknown_name("verdict", str(name), VERDICTS))
    return cast("list[Verdict]", listed)


def checked_requests(requests: Iterable[RequestLike]) -> list[str | InferRequest]:
    """Bare text stays bare, since each engine decides whether it is a message."""
    require_list(requests)
    given = list(itertools.islice(requests, MAX_PROMPTS + 1))
    if not 0 < len(given) <= MAX_PROMPTS:
        raise InvalidRequestError(f"compare takes from 1 to {MAX_PROMPTS} prompts")
    checked: list[str | InferRequest] = []
    for index, value in enumerate(given):
        try:
            request = to_request(value, chat=True)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"request {index}: {error}") from None
        checked.append(value if isinstance(value, str) else request)
    return checked


def _scored_pairs(a: Contender, b: Contender, requests: Sequence[str | InferRequest]) -> list[Pair | str]:
    """For each request, its two answers, or why it has not both."""
    outcomes = [side.answer(requests, [side.config] * len(requests)) for side in (a, b)]
    pairs: list[Pair | str] = []
    for request, first, second in zip(requests, *outcomes, strict=True):
        if isinstance(first, InferError) or isinstance(second, InferError):
            failures = ((name, each) for name, each in (("A", first), ("B", second)) if isinstance(each, InferError))
            pairs.append(" ".join(f"{name} failed: {one_line(error)}." for name, error in failures))
        else:
            pairs.append(Pair(request, (a, first), (b, second)))
    for side in (a, b):
        complete_logprobs([pair for pair in pairs if isinstance(pair, Pair)], side)
    return pairs


def _describe(request: str | InferRequest, pair: Pair | str, tolerance: float) -> PromptComparison:
    prompt, request_id = _shown(request), None if isinstance(request, str) else request.id
    if isinstance(pair, str):
        return PromptComparison(prompt=prompt, request_id=request_id, verdict="error", explanation=pair)
    divergence, differences = _divergence(pair), pair.differences()
    verdict, explanation = diagnose(pair, divergence, tolerance)
    return PromptComparison(
        prompt=prompt,
        request_id=request_id,
        verdict=verdict,
        explanation=explanation,
        divergence=divergence,
        max_difference=max(differences, default=None),
        mean_difference=fmean(differences) if differences else None,
        a=_answer(pair.a),
        b=_answer(pair.b),
    )


def _divergence(pair: Pair) -> Divergence | None:
    a, b, at = pair.a, pair.b, pair.shared
    if not (a.steps and b.steps) or at == len(a.steps) == len(b.steps):
        return None
    if not pair.has_ids and a.response.text == b.response.text:
        return None  # a server that tells no ids may not list its EOS, or may join a character's tokens
    comparable = pair.same_prompt and pair.same_vocabulary
    return Divergence(
        position=at,
        token_a=a.token_text(at),
        token_b=b.token_text(at),
        margin_a=margin(a, b, at) if comparable else None,
        margin_b=margin(b, a, at) if comparable else None,
    )


def _answer(run: Run) -> ComparedAnswer:
    ids = run.token_ids if len(run.token_ids) == len(run.steps) else [None] * len(run.steps)
    columns = zip(run.token_texts(), ids, run.logprobs["A"], run.logprobs["B"], strict=True)
    tokens = [ComparedToken(text=text, token_id=id_, logprob_a=a, logprob_b=b) for text, id_, a, b in columns]
    response = run.response
    return ComparedAnswer(
        text=response.text,
        finish_reason=response.choices[0].finish_reason,
        tokens=tokens,
        prompt_token_ids=response.prompt_token_ids,
        # extra_body is left out, since some servers take their key there.
        config=(response.config or run.side.config).model_dump(mode="json", exclude={"extra_body"}),
        inexact=response.inexact,
    )


def _shown(request: str | InferRequest) -> str:
    if isinstance(request, str):
        text = request
    elif request.messages:
        text = "\n".join(f"{message['role']}: {message['content']}" for message in request.messages)
    else:
        text = str(request.prompt_token_ids) if request.prompt is None else request.prompt
    return shortened(text, _PROMPT_SHOWN).encode(errors="backslashreplace").decode()
