"""A short request can ask for a huge reply, so its largest size is worked out, as JSON, before any work."""

from collections.abc import Sequence

from framework import InvalidRequestError
from framework_server.model import ServedModel
from framework_server.plan import Job

_TOKEN_BYTES = 4
_LOGPROB_BYTES = 80  # each takes about 1 KB of memory while the reply is made
_FLOAT_BYTES = 20
_USUAL_WIDTH = 4096  # of a hidden state, for an engine that does not tell


def limit_reply(jobs: Sequence[Job], model: ServedModel) -> None:
    """Refuses a reply that could be too large. Jobs with no `max_tokens` share the room that the others leave."""
    limit = model.options.max_reply_bytes
    widest = sum(max(_per_token(job, model), _per_prompt_token(job)) for job in jobs)
    if model.context and widest * model.context <= limit:
        return
    open_ended = [job for job in jobs if job.config.max_tokens is None]
    size = sum(_prompt_size(job, model) + _per_token(job, model) * _length(job, model) for job in jobs)
    if size > limit:
        raise InvalidRequestError(
            f"the reply could have {size} bytes, and --max-reply-bytes is {limit}; "
            "ask for fewer prompts, choices, tokens, logprobs or hidden states"
        )
    more = (limit - size) // max(sum(_per_token(job, model) for job in open_ended), 1)
    for job in open_ended:
        if (length := _length(job, model) + more) < (model.context or 0):  # a server that tells none has its own limit
            job.config = job.config.model_copy(update={"max_tokens": length})


def _length(job: Job, model: ServedModel) -> int:
    asked = max(job.config.min_tokens, 1) if job.config.max_tokens is None else job.config.max_tokens
    return min(asked, model.context or asked)


def _per_token(job: Job, model: ServedModel) -> int:
    config = job.config
    has_logprobs = config.logprobs or config.top_logprobs or job.choices > config.n  # a search ranks by them
    logprobs = _LOGPROB_BYTES * (1 + (config.top_logprobs or 0)) if has_logprobs else 0
    state = _FLOAT_BYTES * int(model.told("hidden_size") or _USUAL_WIDTH) if config.return_hidden_states else 0
    return job.choices * (_TOKEN_BYTES + logprobs + state)


def _per_prompt_token(job: Job) -> int:
    """Most routes can repeat the prompt, and its logprobs, with each choice."""
    top, n = job.config.prompt_logprobs, job.config.n
    return (n - 1) * _TOKEN_BYTES + (0 if top is None else n * _LOGPROB_BYTES * (1 + top))


def _prompt_size(job: Job, model: ServedModel) -> int:
    if not (per_token := _per_prompt_token(job)):
        return 0
    return per_token * max(len(model.prompt_ids(job.request) or ()) - job.config.prompt_logprobs_start, 0)
