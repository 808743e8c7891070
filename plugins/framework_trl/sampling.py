"""A trainer's sampling settings as a RequestConfig."""

from collections.abc import Mapping
from typing import Any

from framework import InferEngine, InvalidRequestError, RequestConfig

_BANNED = -1e9
_TRANSFORMERS_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_VLLM_CONSTRAINTS = {"regex": "regex", "json": "json_schema", "choice": "choices", "grammar": "grammar"}
# They steer only how transformers' `generate` pads and caches.
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation", "disable_compile")
_TRAINERS_OWN = ("n", "stream", "logprobs", "logprobs_mode", "return_sampling_mask")


class SamplingSettings:
    """Checked when the trainer is made, before any engine is loaded."""

    def __init__(self, trainer: Any, *, needs_logprobs: bool) -> None:
        args = trainer.args
        given = dict(args.generation_kwargs or {})
        self.seed = given.pop("seed", args.seed)
        self._needs_logprobs = needs_logprobs
        self._is_greedy = not given.pop("do_sample", True)
        replaces_eos = given.pop("eos_token_id", None) is not None  # TRL has put them in `eos_token_ids`
        banned = list(given.pop("suppress_tokens", None) or ())
        fields = {
            "max_tokens": args.max_completion_length,
            "temperature": args.temperature,
            "top_p": args.top_p,
            "top_k": args.top_k,
            "min_p": args.min_p,
            "repetition_penalty": args.repetition_penalty,
            **_request_fields(given),
        }
        fields["stop_token_ids"] = [*trainer.eos_token_ids, *(fields.get("stop_token_ids") or ())]
        if args.vllm_structured_outputs_regex is not None:
            fields["regex"] = args.vllm_structured_outputs_regex
        if self._is_greedy:
            fields["top_k"] = 1  # at temperature 0, logprobs would not be divided by the trainer's temperature

        is_constrained = any(fields.get(name) is not None for name in _VLLM_CONSTRAINTS.values())
        config = RequestConfig(**fields)
        self._cuts = is_constrained or (config.top_k or 0) > 0 or (config.top_p or 1) < 1 or bool(config.min_p)
        self._shifts_logits = config.repetition_penalty not in (None, 1) or any(
            (config.presence_penalty, config.frequency_penalty, config.logit_bias, config.logits_processors)
        )
        if replaces_eos and not is_constrained:
            fields.setdefault("ignore_eos", True)
        # A sampled placeholder would have no image to go with it in the trainer's pass.
        if (image_token_id := getattr(trainer.model.config, "image_token_id", None)) is not None:
            banned.append(image_token_id)
        if banned:
            fields["logit_bias"] = {**(config.logit_bias or {}), **dict.fromkeys(banned, _BANNED)}
        self._fields = fields

    @property
    def processed_equals_tempered(self) -> bool:
        return not (self._cuts or self._shifts_logits)

    def fields_for(self, engine: InferEngine) -> dict[str, Any]:
        """Asks for the logprobs that the trainer computes: over the sampling mask if it gets one, else over all ids."""
        if not self._needs_logprobs:
            return self._fields
        fields, temperature = self._fields | {"logprobs": True}, self._fields["temperature"]
        wants_mask = self._cuts and temperature > 0 and not (self._shifts_logits or self._is_greedy)
        # A server limits its replies, and must reckon a mask that top-k does not bound as the whole vocabulary.
        mask_fits = (fields["top_k"] or 0) > 0 or not hasattr(engine.info, "server")
        if wants_mask and mask_fits and engine.capabilities.honours("return_sampling_mask"):
            return fields | {"logprobs_mode": "processed", "return_sampling_mask": True}
        if engine.info.backend == "vllm" and self.processed_equals_tempered:  # it has no tempered ones
            return fields | {"logprobs_mode": "processed"}
        return fields | {"logprobs_mode": "raw" if temperature == 1 else "tempered"}


def _request_fields(generation_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """TRL hands them to transformers or to vLLM, so a script may have either's names."""
    fields: dict[str, Any] = {}
    for name, value in generation_kwargs.items():
        if name in _TRAINERS_OWN:
            raise InvalidRequestError(f"generation_kwargs cannot set {name}, which the trainer decides")
        if name == "structured_outputs":
            fields |= {_VLLM_CONSTRAINTS.get(kind, kind): each for kind, each in dict(value or {}).items()}
        elif name not in _WITHOUT_EFFECT:
            fields[_TRANSFORMERS_NAMES.get(name, name)] = value
    return fields
