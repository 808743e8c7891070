"""A generate_until request in the framework's terms, and its answer in lm-eval's."""

from collections.abc import Mapping
from typing import Any

from framework import ChatCompletionResponse, InvalidRequestError, RequestConfig
from framework_lm_eval.prompts import Prompts

_LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the first one given counts
_RENAMED = {"min_new_tokens": "min_tokens"}


def config_for(settings: Mapping[str, Any], default_length: int, prompts: Prompts) -> RequestConfig:
    """Greedy unless the task asks to sample. Any other field of RequestConfig may be among the settings."""
    fields = {_RENAMED.get(name, name): value for name, value in settings.items() if value is not None}
    lengths = [fields.pop(name) for name in _LENGTHS if name in fields]
    samples = fields.pop("do_sample", "temperature" in fields)
    until = fields.pop("until", [])
    fields["max_tokens"] = lengths[0] if lengths else default_length
    config = RequestConfig(**fields)
    if config.n != 1:
        raise InvalidRequestError("lm-eval takes one answer to a request, so n must be 1; use the task's repeats")
    if not samples:
        config.temperature = 0
    for stop in filter(None, [until] if isinstance(until, str) else until):
        has_ids = prompts.has_tokenizer and prompts.text.answers_in_ids
        token_id = prompts.vocabulary.special_id(stop) if has_ids else None
        if token_id is None:
            config.stop = [*config.stop, stop]
        else:  # a special token never shows in the text
            config.stop_token_ids = [*config.stop_token_ids, token_id]
    return config


def text_of(response: ChatCompletionResponse, prompts: Prompts) -> str:
    """`hf` decodes an answer apart from its prompt, so a SentencePiece model's first word has no space."""
    text, ids = response.text, response.choices[0].token_ids
    if not ids or not text.startswith(" ") or prompts.text.encoder_decoder:
        return text
    vocabulary = prompts.vocabulary
    loses_space = vocabulary.piece(ids[0], vocabulary.mid_text) == b" " + vocabulary.piece(ids[0], [])
    return text[1:] if loses_space else text
