"""A short request can ask for a huge reply, so its largest size is worked out, as JSON, before any work."""

from collections.abc import Sequence

from framework import InvalidRequestError, UsageInfo
from framework_server.handler import EngineCall
from framework_server.model import ServedModel

_TOKEN_BYTES = 4
_LOGPROB_BYTES = 80  # each takes about 1 KB of memory while the reply is made
_FLOAT_BYTES = 20
_USUAL_WIDTH = 4096  # of a hidden state, for an engine that does not report it
_ID_BYTES = 7
_USUAL_VOCABULARY = 1 << 17
_MOST_CHUNKS_A_WRITE = 256
_MOST_BYTES_A_WRITE = 1 << 15
_CHUNK_BYTES = 128


def limit_reply(calls: Sequence[EngineCall], model: ServedModel) -> None:
    """Refuses a reply that could be too large. Calls with no `max_tokens` share the room that the others leave."""
    limit = model.options.max_reply_bytes
    widest = sum(max(_per_token(call, model), _per_prompt_token(call)) for call in calls)
    if model.context and widest * model.context <= limit:
        return
    open_ended = [call for call in calls if call.config.max_tokens is None]
    size = sum(_prompt_size(call, model) + _per_token(call, model) * _length(call, model) for call in calls)
    if size > limit:
        raise InvalidRequestError(
            f"the reply could have {size} bytes, and --max-reply-bytes is {limit}; "
            "ask for fewer prompts, choices, tokens, logprobs or hidden states, or bound sampling masks with top_k"
        )
    more = (limit - size) // max(sum(_per_token(call, model) for call in open_ended), 1)
    for call in open_ended:
        if (length := _length(call, model) + more) < (
            model.context or 0
        ):  # a server that reports none has its own limit
            call.config = call.config.model_copy(update={"max_tokens": length})


def reply_bytes(call: EngineCall, model: ServedModel, usage: UsageInfo) -> int:
    """About how large a finished call's reply is."""
    output = _per_token(call, model) // call.choices * usage.completion_tokens + _CHUNK_BYTES * call.choices
    return output + _per_prompt_token(call) * usage.prompt_tokens


def chunks_per_write(call: EngineCall, model: ServedModel) -> int:
    """Chunks are formatted on the event loop, so the larger they are, the fewer go together."""
    return max(min(_MOST_BYTES_A_WRITE * call.choices // _per_token(call, model), _MOST_CHUNKS_A_WRITE), 1)


def _length(call: EngineCall, model: ServedModel) -> int:
    asked = max(call.config.min_tokens, 1) if call.config.max_tokens is None else call.config.max_tokens
    return min(asked, model.context or asked)


def _per_token(call: EngineCall, model: ServedModel) -> int:
    config = call.config
    has_logprobs = config.logprobs or config.top_logprobs or call.choices > config.n  # a search ranks by them
    logprobs = _LOGPROB_BYTES * (1 + (config.top_logprobs or 0)) if has_logprobs else 0
    state = _FLOAT_BYTES * int(model.info_field("hidden_size") or _USUAL_WIDTH) if config.return_hidden_states else 0
    mask = _ID_BYTES * _largest_mask(call, model) if config.return_sampling_mask else 0
    return call.choices * (_TOKEN_BYTES + logprobs + state + mask)


def _largest_mask(call: EngineCall, model: ServedModel) -> int:
    whole, top_k = model.vocabulary.size if model.vocabulary else _USUAL_VOCABULARY, call.config.top_k or 0
    return min(top_k, whole) if top_k > 0 else whole


def _per_prompt_token(call: EngineCall) -> int:
    """Most routes can repeat the prompt, and its logprobs, with each choice."""
    top, n = call.config.prompt_logprobs, call.config.n
    return (n - 1) * _TOKEN_BYTES + (0 if top is None else n * _LOGPROB_BYTES * (1 + top))


def _prompt_size(call: EngineCall, model: ServedModel) -> int:
    if not (per_token := _per_prompt_token(call)):
        return 0
    return per_token * max(len(model.prompt_ids(call.request) or ()) - call.config.prompt_logprobs_start, 0)
