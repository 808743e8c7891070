"""Whether a continuation is the greedy one, on a server whose scores do not tell."""

import math
from collections.abc import Callable, Sequence

from framework import EngineError, InferEngine, InferRequest, RequestConfig, Score
from framework.backend import NEUTRAL_VALUES

_CERTAIN = math.log(0.51)  # no other token can be likelier than one with over half the probability


def are_greedy(
    engine: InferEngine,
    pairs: Sequence[tuple[list[int], list[int]]],
    scores: Sequence[Score],
    request_for: Callable[[list[int]], InferRequest],
) -> list[bool]:
    """Where the scores leave it open, the model writes greedily after the context, once for all its continuations."""
    verdicts = [_told_by(score) for score in scores]
    open_pairs = {index: pairs[index] for index, verdict in enumerate(verdicts) if verdict is None}
    while open_pairs:
        lengths: dict[tuple[int, ...], int] = {}
        for context, continuation in open_pairs.values():
            lengths[tuple(context)] = max(len(continuation), lengths.get(tuple(context), 0))
        requests = [request_for(list(context)) for context in lengths]
        configs = [RequestConfig(**{**NEUTRAL_VALUES, "temperature": 0}, max_tokens=n) for n in lengths.values()]
        answers = dict(
            zip(lengths, engine.infer(requests, configs, use_tqdm=False, return_exceptions=False), strict=True)
        )
        for index, (context, continuation) in list(open_pairs.items()):
            if not (written := answers[tuple(context)].choices[0].token_ids):
                raise EngineError("the server tells neither the likeliest tokens nor the ids that it writes")
            if len(written) < len(continuation) and written == continuation[: len(written)]:  # it wrote an EOS
                open_pairs[index] = context + written, continuation[len(written) :]
            else:
                verdicts[index] = written[: len(continuation)] == continuation
                del open_pairs[index]
    return [bool(verdict) for verdict in verdicts]


def _told_by(score: Score) -> bool | None:
    if score.is_greedy is None and all(token.logprob > _CERTAIN for token in score.tokens):
        return True
    return score.is_greedy
