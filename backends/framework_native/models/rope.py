"""RoPE frequencies, with the scalings in use. They are fixed at load, so rotation depends on position alone."""

import decimal
import math
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from framework import UnsupportedError
from framework_native.kernels.operations import Rope
from framework_native.models.settings import Settings

# float32, and in transformers' order of operations: at position 100,000 one ulp of a frequency is a visible angle.
_Floats: TypeAlias = npt.NDArray[np.float32]

# Unlike the C library's powers and logarithms, these are the same on every system.
_DECIMAL = decimal.Context(prec=30)


def _log(number: float) -> float:
    return float(_DECIMAL.ln(decimal.Decimal(number)))


def read_rope(
    settings: Settings, head_dim: int, context: int, max_model_len: int | None, partial: bool = False
) -> tuple[Rope, int]:
    """Returns the rotation, and the longest context that it serves. A `partial` one may turn part of a head."""
    parameters = Settings(settings.take("rope_parameters"), "rope_parameters.")
    if partial:
        head_dim = int(head_dim * parameters.take("partial_rotary_factor", settings.take("partial_rotary_factor", 1.0)))
    for source in (settings, parameters):
        source.expect("partial_rotary_factor", 1.0)
    legacy_kind = parameters.take("type", "default")
    kind = parameters.take("rope_type", legacy_kind)
    base = parameters.take("rope_theta")
    trained = settings.take("original_max_position_embeddings", None)
    trained = parameters.take("original_max_position_embeddings", trained or context)

    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    powers = (_DECIMAL.power(decimal.Decimal(base), decimal.Decimal(float(exponent))) for exponent in exponents)
    periods = np.array([float(power) for power in powers], dtype=np.float32)
    frequencies: _Floats = np.reciprocal(periods)
    scale = 1.0

    if kind == "linear":
        frequencies = frequencies / (factor := parameters.take("factor"))
        # Only when asked, since some configs give the scaled length already.
        context = max(context, min(max_model_len or 0, int(context * factor)))
    elif kind == "dynamic":
        if parameters.take("factor") > 1 and (max_model_len or 0) > context:
            raise UnsupportedError(
                f"past {context} tokens, dynamic RoPE scaling rotates by the length of the text, so cached keys would "
                "not repeat; the transformers backend runs it"
            )
    elif kind == "llama3":
        frequencies = _llama3(parameters, frequencies, trained)
    elif kind == "yarn":
        factor = parameters.take("factor", context / trained)
        frequencies, scale = _yarn(parameters, periods, base, factor, trained), _yarn_scale(parameters, factor)
        context = max(context, int(trained * factor))
    elif kind == "longrope":
        factor = parameters.take("factor", context / trained)
        scale = parameters.take("attention_factor", math.sqrt(1 + _log(factor) / _log(trained)) if factor > 1 else 1.0)
        short, long = parameters.take("short_factor"), parameters.take("long_factor")
        # transformers changes factors as a text grows. Here max_model_len picks one set for every request.
        is_long = max_model_len is not None and max_model_len > trained
        frequencies = np.reciprocal(np.array(long if is_long else short, dtype=np.float32) * periods)
        context = context if is_long else trained
    elif kind != "default":
        parameters.refuse("rope_type", kind)
    parameters.refuse_unread()
    return Rope(tuple(frequencies.tolist()), scale), context


def _llama3(parameters: Settings, frequencies: _Floats, trained: int) -> _Floats:
    factor, low, high = (parameters.take(name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = trained / (2 * math.pi / frequencies)  # within the trained context
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else (turns > low).astype(np.float32)
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, dtype=np.float32)


def _yarn(parameters: Settings, periods: _Floats, base: float, factor: float, trained: int) -> _Floats:
    def pair_with(turns: float) -> float:
        return len(periods) * _log(trained / (turns * 2 * math.pi)) / _log(base)

    first, last = pair_with(parameters.take("beta_fast", 0) or 32), pair_with(parameters.take("beta_slow", 0) or 1)
    if parameters.take("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(periods) - 1)
    kept = 1 - np.clip((np.arange(len(periods), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    return np.asarray(1 / (factor * periods) * (1 - kept) + 1 / periods * kept, dtype=np.float32)


def yarn_magnitude(factor: float, weight: float) -> float:
    return 0.1 * weight * _log(factor) + 1 if factor > 1 else 1.0


def _yarn_scale(parameters: Settings, factor: float) -> float:
    above, below = parameters.take("mscale", None), parameters.take("mscale_all_dim", None)
    default = (
        yarn_magnitude(factor, above) / yarn_magnitude(factor, below) if above and below else yarn_magnitude(factor, 1)
    )
    return float(parameters.take("attention_factor", default))
