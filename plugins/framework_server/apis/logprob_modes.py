"""SGLang's and TGI's logprobs are not raw. Each asks for the plainest mode that gives its own, so most engines can."""

from framework import RequestConfig

_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")


def _adjusts(config: RequestConfig) -> bool:
    """Whether anything acts on the logits before the temperature does."""
    penalties = config.presence_penalty or config.frequency_penalty or config.repetition_penalty not in (None, 1)
    constrained = any(getattr(config, name) is not None for name in _CONSTRAINTS)
    return bool(penalties or constrained or config.logit_bias or config.min_tokens)


def _cuts(config: RequestConfig) -> bool:
    return config.temperature != 0 and bool((config.top_k or 0) > 0 or config.top_p not in (None, 1) or config.min_p)


def _with_mode(config: RequestConfig, *, processed: bool) -> RequestConfig:
    mode = "processed" if processed else "raw" if config.temperature in (0, 1) else "tempered"
    return config.model_copy(update={"logprobs_mode": mode}) if config.logprobs else config


def before_cuts(config: RequestConfig) -> RequestConfig:
    """No mode has penalties without the cuts, so a request with both gets the temperature alone."""
    return _with_mode(config, processed=_adjusts(config) and not _cuts(config))


def after_everything(config: RequestConfig) -> RequestConfig:
    return _with_mode(config, processed=_adjusts(config) or _cuts(config))
