"""How close the call was, at the token where two answers part."""

from framework.apps.comparison.forcing import has_exact_logprobs, plain_config, raw_steps
from framework.apps.comparison.runs import Run
from framework.apps.reporting.traces import TokenKey, keys_of


def margin(run: Run, other: Run, position: int) -> float | None:
    """How far `run`'s engine puts its own token above the other's, after its bias and penalties."""
    if position >= min(len(run.steps), len(other.steps)):
        return None
    own, rival = run.steps[position].key, other.steps[position].key
    written = keys_of(run.steps[:position])
    by_id = isinstance(own, int)
    if not by_id and run.option("logit_bias"):
        return None
    if run.option("repetition_penalty") != 1 and (not by_id or {own, rival} & {*run.prompt_ids, *written}):
        lead = _lead_after_repetition_penalty(run, position, own, rival)
    else:
        values = run.logprobs[run.side.name][position], other.logprobs[run.side.name][position]
        lead = None if values[0] is None or values[1] is None else values[0] - values[1]

    def adjustment(key: TokenKey) -> float:
        count = written.count(key)
        penalty = run.option("frequency_penalty") * count + run.option("presence_penalty") * min(count, 1)
        return float(run.option("logit_bias").get(key, 0) - penalty)

    return None if lead is None else lead + adjustment(own) - adjustment(rival)


def least_raw_margin(run: Run, other: Run, position: int) -> float:
    """What can still be said when the other's token is not even among the candidates."""
    step = run.steps[position]
    if step.logprob is None or not step.top or not has_exact_logprobs(run.response):
        return 0.0
    return 0.0 if other.steps[position].key in step.top else step.logprob - step.floor


def _lead_after_repetition_penalty(run: Run, position: int, own: TokenKey, rival: TokenKey) -> float | None:
    """That penalty scales logits, which logprobs do not give away, so the engine is asked."""
    if not (run.prompt_ids and run.token_ids and run.side.config.logprobs) or run.option("logit_bias"):
        return None
    penalty = run.option("repetition_penalty")
    config = plain_config(run.side, max_tokens=1, repetition_penalty=penalty, logprobs_mode="processed")
    for step in raw_steps(run.side.answer([run.prefix(position)], [config])[0]):
        first, second = step.logprob_of(own), step.logprob_of(rival)
        if first is not None and second is not None:
            return first - second
    return None
