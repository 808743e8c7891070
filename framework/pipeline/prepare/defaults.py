"""What a checkpoint's generation config contributes to a request."""

import logging
from collections.abc import Mapping
from typing import Any

from framework.contract.capabilities import NEUTRAL_VALUES
from framework.contract.errors import InvalidRequestError, LoadError
from framework.contract.requests import RequestConfig

logger = logging.getLogger("framework.defaults")

_INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")

# Settings that change what transformers' `generate` writes and have no field here, with the value that turns each off.
_NOT_APPLIED: Mapping[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_new_tokens": None,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def eos_ids(generation_config: Mapping[str, Any], tokenizer: Any) -> frozenset[int]:
    listed = generation_config.get("eos_token_id")
    ids = [*listed] if isinstance(listed, list | tuple) else [listed]
    if not all(token_id is None or isinstance(token_id, int) for token_id in ids):
        raise LoadError(f"the checkpoint's eos_token_id must be an id or a list of ids, not {listed!r:.60}")
    return frozenset(token_id for token_id in [*ids, tokenizer.eos_token_id] if token_id is not None)


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The value that each unset sampling field takes. Logs those that are not neutral."""
    written = {name: generation_config[name] for name in _INHERITED if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        written["temperature"] = 0.0
    try:
        checked = RequestConfig(**written)
    except InvalidRequestError as error:
        raise LoadError(
            f"the checkpoint's generation config has a bad {error}; try generation_config=neutral"
        ) from None
    inherited = {name: getattr(checked, name) for name in written if getattr(checked, name) != NEUTRAL_VALUES[name]}
    if inherited:
        values = ", ".join(f"{name}={value}" for name, value in inherited.items())
        logger.warning("unset fields take the checkpoint's %s; generation_config=neutral turns this off", values)
    if unused := [name for name, off in _NOT_APPLIED.items() if generation_config.get(name) not in (None, off)]:
        logger.warning("the checkpoint's generation config sets %s, which no backend applies", ", ".join(unused))
    return {name: NEUTRAL_VALUES[name] for name in _INHERITED} | inherited
